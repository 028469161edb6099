"""From settings to warm engines, one for each replica."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from jetstream_pt import kernels, weights
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.compiling import Compiled, compile_all, use_persistent_cache
from jetstream_pt.engine.engine import Engine
from jetstream_pt.engine.memory import bytes_per_device, free_bytes_per_device, gib
from jetstream_pt.engine.programs import Programs
from jetstream_pt.engine.runner import Runner
from jetstream_pt.engine.sizes import derive_sizes
from jetstream_pt.errors import ConfigError
from jetstream_pt.sampling import SamplerSet

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replica:
    engine: Engine
    target: kernels.Target


def replica_devices(config: EngineConfig, devices: list[Any]) -> list[list[Any]]:
    """The devices as a grid: a row for each replica, which is tensor parallel along it."""
    replicas = len(devices) if config.shard_on_batch else config.data_parallel_size
    if len(devices) % replicas:
        choices = ", ".join(str(n) for n in range(1, len(devices) + 1) if len(devices) % n == 0)
        raise ConfigError(f"--data_parallel_size={replicas} does not divide {len(devices)} devices; choose {choices}")
    width = len(devices) // replicas
    return [devices[start : start + width] for start in range(0, len(devices), width)]


def start_replicas(
    config: EngineConfig, source: weights.ModelSource, devices: list[Any] | None = None
) -> tuple[list[Replica], SamplerSet]:
    """Whatever can be refused is refused before a weight is read or a program compiled."""
    use_persistent_cache(config)
    devices = devices or jax.devices()
    targets = [kernels.pick_target(row, config) for row in replica_devices(config, devices)]
    samplers = SamplerSet(config, source.config.vocab_size, source.generation_config, targets[0])
    free_bytes = free_bytes_per_device(devices)
    return [Replica(_start(config, source, target, samplers, free_bytes), target) for target in targets], samplers


def _start(
    config: EngineConfig, source: weights.ModelSource, target: kernels.Target, samplers: SamplerSet, free_bytes: int
) -> Engine:
    shapes = weights.abstract_model(source, config, target)
    sizes = derive_sizes(config, source.config, shapes, target, free_bytes)
    programs = Programs(shapes, samplers, sizes, target, config.quantize_kv_cache)
    logger.info(
        "%s on %d %s device(s) with the %s kernels; each holds %s of weights and %s of cache",
        source.name,
        target.mesh.size,
        target.mesh.devices.flat[0].device_kind,
        target.backend.name,
        gib(bytes_per_device(shapes)),
        gib(bytes_per_device(programs.state.pool)),
    )
    logger.info(
        "%d slots of up to %d tokens share a cache of %d tokens, in pages of %d",
        *(sizes.slots, sizes.max_length, sizes.capacity, sizes.page_size),
    )
    # Programs need only shapes, so they compile while the weights download and load.
    with ThreadPoolExecutor(1, "trace") as tracer:
        remaining = programs.all()
        compiling = tracer.submit(compile_all, remaining)
        try:
            model = weights.load_model(source, config, target)
            compiled = compiling.result()
        finally:
            remaining.clear()  # After an error or Ctrl-C, only the programs already begun are waited for.
    _log_buckets(compiled, sizes.omitted_buckets)
    return Engine(Runner(model, sizes, compiled), samplers)


def _log_buckets(compiled: dict[tuple[str, int], Compiled], omitted: tuple[int, ...]) -> None:
    kept = [f"{size} ({program.seconds:.1f} s)" for (kind, size), program in sorted(compiled.items()) if kind == "step"]
    others = sum(program.seconds for (kind, _), program in compiled.items() if kind != "step")
    logger.info("Token buckets kept, with compile times: %s; head and samplers %.1f s", ", ".join(kept), others)
    if omitted:
        logger.info("Token buckets omitted, above --max_num_batched_tokens: %s", ", ".join(map(str, omitted)))
