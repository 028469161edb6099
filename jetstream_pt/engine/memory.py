"""How much memory arrays take on a device, and how much a device has left."""

import math
from pathlib import Path
from typing import Any

import jax
import psutil

# The limit and usage files of cgroup v2 and v1, with the line of memory.stat that counts reclaimable file pages.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def bytes_per_device(tree: Any) -> int:
    """What one device holds of a pytree of sharded arrays, real or abstract."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * jax.dtypes.itemsize_bits(leaf.dtype) // 8
        for leaf in jax.tree.leaves(tree)
    )


def free_bytes_per_device(devices: list[Any]) -> int:
    """The least that any of these local devices has free. CPU devices share the host's memory equally."""
    if devices[0].platform == "cpu":
        return _free_host_bytes() // len(devices)
    return min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in (d.memory_stats() for d in devices))


def gib(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"


def _free_host_bytes() -> int:
    free: int = psutil.virtual_memory().available
    for folder, limit, usage, reclaimable in _CGROUPS:
        try:
            room = int(Path(folder, limit).read_text()) - int(Path(folder, usage).read_text())
            stats = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # No such hierarchy, or a limit of "max".
            continue
        free = min(free, room + int(stats.get(reclaimable, 0)))
    return free
