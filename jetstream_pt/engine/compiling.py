"""Compiles programs ahead of service, and counts every compilation in the process."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.monitoring

from jetstream_pt.engine.programs import Program
from jetstream_pt.engine.runner import Executables

_MAX_THREADS = 8  # Each holds a compiler's working memory.

_lock = threading.Lock()
_compilations = 0


def _count(event: str, duration_secs: float, **kwargs: Any) -> None:
    global _compilations
    if event == "/jax/core/compile/backend_compile_duration":
        with _lock:
            _compilations += 1


jax.monitoring.register_event_duration_secs_listener(_count)


def compilations() -> int:
    """Programs that JAX has compiled or read from its cache, whoever asked for them."""
    return _compilations


class Warmup:
    """Compiles programs in the background. They need only shapes, so this overlaps with loading the weights.

    Calling a result cannot compile: an argument of another shape is an error.
    """

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, int], float] = {}  # By kind and size, tracing included.
        # Tracing needs the interpreter and compiling does not, so one thread traces for several that compile.
        self._tracer = ThreadPoolExecutor(1, "trace")
        self._compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "compile")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # After an error or Ctrl-C, only the programs already begun are waited for.
        self._tracer.shutdown(cancel_futures=True)
        self._compilers.shutdown(cancel_futures=True)

    def start(self, programs: Iterable[Program]) -> Callable[[], Executables]:
        """Returns a function that waits for these programs."""
        pending = {(program.kind, program.size): self._tracer.submit(self._trace, program) for program in programs}
        return lambda: {key: traced.result().result() for key, traced in pending.items()}

    def _trace(self, program: Program) -> Future[jax.stages.Compiled]:
        lowered = self._timed(program, program.lower)
        return self._compilers.submit(self._timed, program, lowered.compile)

    def _timed(self, program: Program, work: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = work()
        key = program.kind, program.size
        self.seconds[key] = self.seconds.get(key, 0) + time.perf_counter() - started
        return result
