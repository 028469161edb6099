"""The TPU back end: Pallas kernels where XLA would copy or widen, and XLA everywhere else."""

from jetstream_pt.kernels.tpu.backend import TpuBackend, create_backend

__all__ = ["TpuBackend", "create_backend"]
