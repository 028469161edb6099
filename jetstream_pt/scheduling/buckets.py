"""The step sizes that are compiled: ladders, the token budget, and the best ladder for recorded traffic."""

import bisect
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jetstream_pt.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_BUCKETS = 128
MAX_STEP_TOKENS = 1 << 16
MAX_TRAFFIC_BYTES = 4 << 20
TRAFFIC_VERSION = 1


class Buckets(NamedTuple):
    kept: tuple[int, ...]
    omitted: tuple[int, ...]


def ladder(low: int, step: int, high: int) -> tuple[int, ...]:
    """Doubles from `low` up to `step`, then climbs by `step`; `high` is always the last rung."""
    rungs = []
    size = low
    while size < high:
        rungs.append(size)
        size = min(2 * size, step) if size < step else (size // step + 1) * step
    return (*rungs, high)


def parse_buckets(text: str) -> tuple[int, ...]:
    """Reads `min:step:max` or a comma-separated list."""
    is_ladder = ":" in text
    try:
        numbers = [int(part) for part in text.split(":" if is_ladder else ",")]
    except ValueError:
        numbers = []
    if not numbers or (is_ladder and len(numbers) != 3):
        raise ConfigError(f"--token_buckets must be min:step:max or a list such as 8,48,200, not {text!r}")
    if not all(1 <= number <= MAX_STEP_TOKENS for number in numbers):
        raise ConfigError(f"--token_buckets={text}: each number must be from 1 to {MAX_STEP_TOKENS}")
    if is_ladder and numbers[0] > numbers[2]:
        raise ConfigError(f"--token_buckets={text}: min {numbers[0]} is above max {numbers[2]}")
    buckets = ladder(*numbers) if is_ladder else tuple(sorted(set(numbers)))
    if len(buckets) > MAX_BUCKETS:
        raise ConfigError(f"--token_buckets={text} has {len(buckets)} buckets; the limit is {MAX_BUCKETS}")
    return buckets


def within_budget(buckets: Sequence[int], budget: int | None, slots: int) -> Buckets:
    """Drops the buckets above the budget. The largest kept one always holds a token for every slot."""
    smallest = max(buckets[0], slots)
    if budget is None:
        budget = max(buckets[-1], smallest)
    elif budget < smallest:
        reason = "leaves no bucket" if budget < buckets[0] else f"is less than the {slots} slots"
        logger.error("--max_num_batched_tokens=%d %s; using the smallest that works, %d", budget, reason, smallest)
        budget = smallest
    kept = tuple(size for size in buckets if size <= budget)
    return Buckets(kept if kept[-1] >= slots else (*kept, min(budget, 2 * slots)), tuple(buckets[len(kept) :]))


def bucket_for(buckets: Sequence[int], size: int) -> int:
    return buckets[bisect.bisect_left(buckets, size)]


def padding_waste(step_sizes: Mapping[int, int], buckets: Sequence[int]) -> float:
    """The share of positions that would be padding. A step above the largest bucket is cut into several."""
    real = padded = 0
    for size, count in step_sizes.items():
        whole, rest = divmod(size, buckets[-1])
        real += size * count
        padded += (whole * buckets[-1] + (bucket_for(buckets, rest) if rest else 0)) * count
    return 1 - real / padded if padded else 0.0


def best_buckets(step_sizes: Mapping[int, int], count: int) -> tuple[int, ...]:
    """The `count` buckets, or fewer if fewer sizes occur, that pad this traffic least."""
    if not 1 <= count <= MAX_BUCKETS:
        raise ConfigError(f"the number of buckets must be from 1 to {MAX_BUCKETS}, not {count}")
    sizes = np.array(sorted(step_sizes))
    if len(sizes) <= count:
        return tuple(sizes.tolist())
    steps_up_to = np.cumsum([float(step_sizes[size]) for size in sizes.tolist()])
    # cost[i]: the fewest positions that serve sizes[: i + 1] with the buckets placed so far, the last at sizes[i].
    cost = sizes * steps_up_to
    choices = []
    for placed in range(1, count):
        below = np.zeros(len(sizes), int)
        improved = np.full(len(sizes), np.inf)
        for i in range(placed, len(sizes)):
            options = cost[:i] + sizes[i] * (steps_up_to[i] - steps_up_to[:i])
            below[i] = options.argmin()
            improved[i] = options[below[i]]
        cost = improved
        choices.append(below)
    chosen = [len(sizes) - 1]
    for below in reversed(choices):
        chosen.append(below[chosen[-1]])
    return tuple(sizes[chosen[::-1]].tolist())


def save_traffic(path: str | os.PathLike[str], step_sizes: Mapping[int, int]) -> None:
    """Writes the histogram of step sizes; a reader never sees half a file."""
    partial = Path(f"{os.fspath(path)}.partial")
    partial.write_text(json.dumps({"version": TRAFFIC_VERSION, "step_sizes": dict(sorted(step_sizes.items()))}) + "\n")
    partial.replace(path)


def load_traffic(path: str | os.PathLike[str]) -> dict[int, int]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TRAFFIC_BYTES + 1)
        if len(data) > MAX_TRAFFIC_BYTES:
            raise ValueError(f"it is larger than {MAX_TRAFFIC_BYTES} bytes")
        document = json.loads(data)
        if not isinstance(document, dict) or not isinstance(document.get("step_sizes"), dict):
            raise ValueError("it has no step_sizes object")
        if document.get("version") != TRAFFIC_VERSION:
            raise ValueError(f"it has version {document.get('version')!r}, and this release reads {TRAFFIC_VERSION}")
        step_sizes = {int(size): count for size, count in document["step_sizes"].items()}
        for size, count in step_sizes.items():
            if not 1 <= size <= MAX_STEP_TOKENS or type(count) is not int or not 1 <= count < 1 << 63:
                raise ValueError(f"{size}: {count!r} is not a step size with a count")
        if not step_sizes:
            raise ValueError("it records no steps")
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read the traffic file {os.fspath(path)}: {error}") from error
    return step_sizes
