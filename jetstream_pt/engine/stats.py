"""A snapshot of the engines' counters."""

from collections import Counter
from dataclasses import dataclass

from jetstream_pt.engine.compiling import compilations
from jetstream_pt.engine.engine import Engine
from jetstream_pt.scheduling.buckets import bucket_for


@dataclass(frozen=True)
class Stats:
    """Summed over the replicas."""

    slots: int
    running: int
    waiting: int
    pages: int
    pages_in_use: int
    preemptions: int
    prefix_hit_tokens: int
    compilations: int
    drafted_tokens: int
    accepted_tokens: int
    steps: int
    real_tokens: int
    padded_tokens: int  # Positions in the buckets that ran, real tokens included.
    step_sizes: dict[int, int]


def snapshot(engines: list[Engine]) -> Stats:
    """Safe from any thread: it only reads numbers, so it answers even while a step hangs."""
    schedulers = [engine.scheduler for engine in engines]
    step_sizes: Counter[int] = Counter()
    padded_tokens = 0
    for engine in engines:
        sizes = dict(engine.step_sizes)
        step_sizes.update(sizes)
        padded_tokens += sum(bucket_for(engine.sizes.token_buckets, size) * count for size, count in sizes.items())
    return Stats(
        slots=sum(engine.sizes.slots for engine in engines),
        running=sum(scheduler.running for scheduler in schedulers),
        waiting=sum(scheduler.waiting for scheduler in schedulers),
        pages=sum(scheduler.pages.capacity for scheduler in schedulers),
        pages_in_use=sum(scheduler.pages.in_use for scheduler in schedulers),
        preemptions=sum(scheduler.preemptions for scheduler in schedulers),
        prefix_hit_tokens=sum(scheduler.prefix_hit_tokens for scheduler in schedulers),
        compilations=compilations(),
        drafted_tokens=sum(engine.drafted_tokens for engine in engines),
        accepted_tokens=sum(engine.accepted_tokens for engine in engines),
        steps=step_sizes.total(),
        real_tokens=sum(size * count for size, count in step_sizes.items()),
        padded_tokens=padded_tokens,
        step_sizes=dict(step_sizes),
    )
