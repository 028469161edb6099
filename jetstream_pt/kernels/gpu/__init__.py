"""The GPU back end: a Pallas kernel for attention, and XLA for everything else."""

from jetstream_pt.kernels.gpu.backend import GpuBackend, create_backend

__all__ = ["GpuBackend", "create_backend"]
