"""Chooses the back end for a set of devices."""

import dataclasses
import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels.backend import AXIS, Backend, Target
from jetstream_pt.kernels.cpu import library, rounding
from jetstream_pt.kernels.cpu.backend import CpuBackend
from jetstream_pt.kernels.reference import ReferenceBackend

logger = logging.getLogger(__name__)

_TINY_VOCABULARY = 4096


def pick_target(devices: Sequence[Any], config: EngineConfig) -> Target:
    """One tensor-parallel replica over `devices`."""
    if config.sequence_parallel and len(devices) == 1:
        raise ConfigError("--sequence_parallel splits the tokens among a replica's devices, and this replica has one")
    platform = devices[0].platform
    if config.tpu_attention != "auto" and (platform != "tpu" or config.kernels == "reference"):
        cause = "--kernels=reference replaces them" if platform == "tpu" else f"these devices are of type {platform}"
        raise ConfigError(f"--tpu_attention={config.tpu_attention} needs the TPU kernels, but {cause}")
    dtype = np.dtype(jnp.bfloat16 if config.bf16_enable else jnp.float32)
    backend: Backend = ReferenceBackend()
    if config.kernels == "reference":
        logger.warning("Using the slow path, plain jax.numpy, as --kernels=reference asks")
    elif platform == "gpu" and not importlib.util.find_spec("jax.experimental.pallas.triton"):
        raise ConfigError(
            f"the GPU kernel needs Pallas's Triton back end, which JAX {jax.__version__} no longer has: "
            "pip install 'jax[cuda13]<0.12.2', or pass --kernels=reference"
        )
    elif platform in ("tpu", "gpu"):
        backend = importlib.import_module(f"jetstream_pt.kernels.{platform}").create_backend(devices, config)
    elif platform == "cpu":
        backend = _cpu_backend(config)
    else:
        logger.warning("Using the slow path, plain jax.numpy: there are no tuned kernels for %s", platform)
    # CPUs compute in float32 anyway, so narrower activations would only add conversions.
    activation_dtype = np.dtype(np.float32) if platform == "cpu" else dtype
    if config.sequence_parallel and platform == "tpu":
        devices = in_ring_order(devices)
    return Target(Mesh(np.array(devices), (AXIS,)), backend, dtype, activation_dtype, config.sequence_parallel)


def tower_target(target: Target) -> Target:
    """Returns the target on which the vision tower of a model on `target` runs."""
    backend = target.backend
    if isinstance(backend, CpuBackend) and target.dtype == jnp.bfloat16:
        rounds = backend.library.instruction_set == rounding.INSTRUCTION_SET
        backend = rounding.RoundingBackend(backend.library) if rounds else backend
    return dataclasses.replace(target, backend=backend, sequence_parallel=False)


def sampler_options(target: Target, vocab_size: int) -> dict[str, Any]:
    """What `jax.jit` needs besides, for a program that is hundreds of small loops over one row of logits."""
    if target.mesh.devices.flat[0].platform != "cpu":
        return {}
    # Handing half a row to another thread takes longer than the loop.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    if vocab_size <= _TINY_VOCABULARY and jax.__version_info__ < (0, 11):
        # XLA's older emitters compile in half the time, but leave some loops unvectorized, which a long row would feel.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def compiler_options(target: Target) -> dict[str, Any]:
    """What `jax.jit` needs for a program that runs on `target`."""
    if target.mesh.devices.flat[0].platform != "tpu":
        return {}
    # XLA would end each program by prefetching an argument for its own next run, but another program runs next.
    options: dict[str, Any] = {"xla_max_cross_program_prefetches": 0}
    if target.sequence_parallel:
        # A collective matmul multiplies each share of the tokens while the next one travels round the ring.
        for collective in ("all_gather", "reduce_scatter"):
            options[f"xla_tpu_{collective}_collective_matmul_mode"] = "post_spmd"
    return options


def in_ring_order(devices: Sequence[Any]) -> list[Any]:
    """A block of TPU devices, each next to the one before it, and the last next to the first if the rows are even.

    An all-reduce finds its own ring, but a collective matmul sends from each device of the mesh to the next.
    The ring snakes through the rows, and returns along the first column.
    """

    def row_of(device: Any) -> tuple[int, int]:
        _, y, z = device.coords
        return z, -y if z % 2 else y

    rows, first = sorted(set(map(row_of, devices))), min(device.coords[0] for device in devices)

    def place(device: Any) -> tuple[int, ...]:
        row, x = rows.index(row_of(device)), device.coords[0]
        return (1, -row, 0) if x == first else (0, row, -x if row % 2 else x)

    return sorted(devices, key=place)


def _cpu_backend(config: EngineConfig) -> Backend:
    native = library.best()
    if native is None:
        logger.warning(
            "Using the slow path, plain jax.numpy: the CPU kernels were not built. "
            "Install a C++17 compiler, then install jetstream_pt again"
        )
        return ReferenceBackend()
    threads = config.cpu_threads or library.usable_cores()
    native.set_threads(threads)
    logger.info("CPU kernels: %s, %d threads", native.instruction_set, threads)
    # Arm has no instruction that makes int16 quicker than float32.
    return CpuBackend(native, integer_attention=config.quantize_activation and native.instruction_set.startswith("avx"))
