"""What the figures were measured on."""

import contextlib
import importlib.metadata
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from jetstream_pt import __version__

from .race import Worker

_BYTES = 1 << 30  # Far beyond any last-level cache.
_ROW = 4096


def describe(threads: int) -> dict[str, Any]:
    cpu, versions = platform.processor(), {"jetstream_pt": __version__, "python": platform.python_version()}
    with contextlib.suppress(OSError, IndexError):
        info = Path("/proc/cpuinfo").read_text()
        features = [name for name in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8") if f" {name} " in info]
        cpu = ", ".join([re.findall(r"model name\s*: (.*)", info)[0], *features])
    for package in ("jax", "ctranslate2"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"date": datetime.now(UTC).date().isoformat(), "cpu": cpu, "threads": threads, "versions": versions}


def read_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` cores read from memory."""
    # A plain maximum is one stream of reads per core and a BLAS product several, which many CPUs fetch faster.
    with Worker(_Reader, threads) as reader:
        return max(reader.call("read", kind) for kind in ("maximum", "product") for _ in range(5))


class _Reader:
    def __init__(self, threads: int) -> None:
        self._table = np.ones((_BYTES // 4 // _ROW, _ROW), np.float32)
        self._threads = threads

    def read(self, kind: str) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            start = time.perf_counter()
            if kind == "maximum":
                list(pool.map(np.max, np.array_split(self._table, self._threads)))
            else:
                self._table @ self._table[0]  # BLAS has a thread for each core that we are held to.
            return self._table.nbytes / (time.perf_counter() - start)
