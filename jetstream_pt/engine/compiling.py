"""Compiles programs ahead of service, through the persistent cache, and counts every compilation in the process."""

import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.monitoring

from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.programs import Program


_MAX_THREADS = 8  # Each holds a compiler's working memory.

_lock = threading.Lock()
_compilations = 0


def _count(event: str, _seconds: float, **_details: Any) -> None:
    global _compilations
    if event == "/jax/core/compile/backend_compile_duration":
        with _lock:
            _compilations += 1


jax.monitoring.register_event_duration_secs_listener(_count)


def compilations() -> int:
    """Programs that JAX has compiled or read from its cache, whoever asked for them."""
    return _compilations


def use_persistent_cache(config: EngineConfig) -> None:
    folder = os.path.expanduser(config.internal_jax_compilation_cache_dir)
    jax.config.update("jax_compilation_cache_dir", folder or None)
    for name in ("min_entry_size_bytes", "min_compile_time_secs"):
        jax.config.update(f"jax_persistent_cache_{name}", getattr(config, f"internal_jax_persistent_cache_{name}"))


class Compiled(NamedTuple):
    """Calling it cannot compile: an argument of another shape is an error."""

    run: jax.stages.Compiled
    seconds: float


def compile_all(programs: Iterable[Program]) -> dict[tuple[str, int], Compiled]:
    """By kind and size. Tracing needs the interpreter and compiling does not, so the two overlap."""

    def finish(lowered: jax.stages.Lowered, tracing_seconds: float) -> Compiled:
        started = time.perf_counter()
        return Compiled(lowered.compile(), tracing_seconds + time.perf_counter() - started)

    pending: dict[tuple[str, int], Future[Compiled]] = {}
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "compile")
    try:
        for program in programs:
            started = time.perf_counter()
            lowered = program.lower()
            pending[program.kind, program.size] = threads.submit(finish, lowered, time.perf_counter() - started)
        return {key: future.result() for key, future in pending.items()}
    finally:
        threads.shutdown(cancel_futures=True)
