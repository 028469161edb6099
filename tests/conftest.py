import os
import tempfile

# Before JAX is imported: eight simulated devices, and never a search for a TPU.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

# Tests start many engines of the same shapes; this compiles each shape once in a run, subprocesses included.
_compile_cache = tempfile.TemporaryDirectory(prefix="jetstream-tests-")
os.environ.setdefault("TEST_COMPILE_CACHE", _compile_cache.name)
