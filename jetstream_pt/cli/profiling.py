"""JAX traces for the commands that run without a server."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jetstream_pt.config import Settings, setting
from jetstream_pt.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ProfilingConfig(Settings):
    """Tracing."""

    profiling_output: str = setting("", "Folder for a JAX trace of decoding, to open in XProf or TensorBoard.")
    profiling_prefill: bool = setting(False, "Trace prefill as well.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.profiling_prefill and not self.profiling_output:
            raise ConfigError("--profiling_prefill needs --profiling_output")


@contextlib.contextmanager
def tracing(config: ProfilingConfig) -> Iterator[Callable[[], None]]:
    """Traces what the flags ask for. Call the yielded function when decoding begins; later calls do nothing."""
    import jax

    with contextlib.ExitStack() as stack:
        pending = bool(config.profiling_output)

        def start() -> None:
            nonlocal pending
            if pending:
                pending = False
                stack.enter_context(jax.profiler.trace(config.profiling_output))

        if config.profiling_prefill:
            start()
        yield start
