"""JAX's persistent compile cache, and what to do when it is damaged."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jetstream_pt.config import EngineConfig

logger = logging.getLogger(__name__)

_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w+)': (.*)")


@contextlib.contextmanager
def persistent_cache(config: EngineConfig) -> Iterator[None]:
    """Programs compiled inside go through the cache.

    JAX compiles around an entry that it cannot read or write, but warns for each and never replaces one. So the
    entries of that kind of program are removed, and the warnings become one line.
    """
    folder = os.path.expanduser(config.internal_jax_compilation_cache_dir) or None
    if folder != jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()  # Or it would keep the folder of this process's first engine.
    for name in ("min_entry_size_bytes", "min_compile_time_secs"):
        jax.config.update(f"jax_persistent_cache_{name}", getattr(config, f"internal_jax_persistent_cache_{name}"))

    cleared: set[str] = set()
    show = warnings.showwarning

    def hear(message: Warning | str, *details: Any, **more: Any) -> None:
        complaint = _COMPLAINT.match(str(message))
        if not complaint or not folder:
            return show(message, *details, **more)
        action, program, cause = complaint.groups()
        if not cleared:
            logger.warning("Error %s the compile cache in %s, so programs are compiled anew: %s", action, folder, cause)
        if program not in cleared or action == "writing":
            cleared.add(program)
            for entry in Path(folder).glob(f"{program}-*-cache"):
                with contextlib.suppress(OSError):
                    entry.unlink()
        return None

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _COMPLAINT.pattern)
        warnings.showwarning = hear
        yield
