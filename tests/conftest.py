import os

# Before JAX is imported: eight simulated devices, and never a search for a TPU.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
