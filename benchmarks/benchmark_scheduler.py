"""The engine's host work per step, and how full its buckets are, with a stand-in for the device."""

import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from jetstream_pt import kernels
from jetstream_pt.cli.flags import parse
from jetstream_pt.cli.main import run_script
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.engine import Engine
from jetstream_pt.engine.runner import Executor
from jetstream_pt.engine.sizes import MAX_CUTS, Sizes, token_buckets
from jetstream_pt.params import MAX_LOGPROBS, SamplingParams
from jetstream_pt.request import Request
from jetstream_pt.sampling import SamplerSet
from jetstream_pt.scheduling.buckets import bucket_for

VOCAB_SIZE, MAX_LENGTH = 32000, 2048
PROFILES = {"CPU": (32, 16, 0), "TPU": (256, 128, MAX_CUTS)}  # Slots, page size and cuts.


class Ready(np.ndarray):
    """A result that is already on the host."""

    def copy_to_host_async(self) -> None: ...

    def block_until_ready(self) -> None: ...


class NoModel(NamedTuple):
    """A tree with no weights, and a config with no vision tower."""

    @property
    def config(self) -> Any:
        return SimpleNamespace(tower=None)


def stand_in_engine(profile: str, samplers: SamplerSet) -> Engine:
    """Only the compiled programs are replaced: planning, packing their inputs and reading their results are real."""
    slots, page_size, cuts = PROFILES[profile]
    buckets = token_buckets(EngineConfig(model_name="llama-2", batch_size=slots), on_host=profile == "CPU").kept
    sizes = Sizes(slots, MAX_LENGTH, page_size, slots * MAX_LENGTH // page_size + 1, buckets, (slots,), cuts=cuts)
    rows = np.full((slots, 2 + 2 * MAX_LOGPROBS), 7, np.int32).view(Ready)
    results: dict[str, Any] = {"step": (0, 0, rows), "head": rows, "sample": (0, 0, rows, 0, 0), "load": (0, 0)}
    results |= {"allocate_pool": (0, 0), "allocate_slots": (0, 0, [0])}
    programs: dict[tuple[str, int], Any] = {
        (kind, size): lambda *_, result=result: result
        for kind, result in results.items()
        for size in (0, slots, *buckets)
    }
    model: Any = NoModel()
    return Engine(Executor(model, sizes, programs), samplers)


def run(engine: Engine, samplers: SamplerSet, backlog: int, median_answer: int, steps: int) -> dict[str, float]:
    """Keeps `backlog` requests waiting. Lengths are log-normal, and prompts have a median of 200 tokens."""
    rng, serial = random.Random(0), iter(range(sys.maxsize))
    params = samplers.resolve(SamplingParams(temperature=0.8, top_p=0.9, seed=1), jetstream=False)
    text = tuple(rng.choices(range(VOCAB_SIZE), k=1 << 16))

    def length(median: int) -> int:
        return max(1, min(round(median * rng.lognormvariate(0, 0.9)), MAX_LENGTH // 2))

    def refill() -> None:
        while engine.scheduler.waiting < backlog:
            start = rng.randrange(len(text) - MAX_LENGTH)
            engine.submit(
                Request(next(serial), text[start : start + length(200)], params, length(median_answer), frozenset())
            )

    seconds, positions = [], defaultdict(int)
    plan: Callable[[], Any] = engine.scheduler.plan

    def counted_plan() -> Any:
        step = plan()
        if len(step.slots) > len(step.sampled) or step.counts[-1] > 1 or step.admitted:
            positions["real"] += step.size
            positions["all"] += bucket_for(engine.sizes.token_buckets, step.size)
        return step

    engine.scheduler.plan = counted_plan
    for _ in range(steps):
        refill()
        started = time.thread_time()
        engine.step()
        seconds.append(time.thread_time() - started)
    steady = seconds[steps // 4 :]
    return {
        "mean": 1e3 * statistics.mean(steady),
        "p99": 1e3 * float(np.percentile(steady, 99)),
        "fill": 100 * positions["real"] / positions["all"],
    }


def main(argv: list[str]) -> int:
    parse(argv)
    config = EngineConfig(model_name="llama-2")
    samplers = SamplerSet(config, VOCAB_SIZE, {}, kernels.pick_target(jax.devices("cpu")[:1], config))
    print("| Default sizes | Slots | Median answer | Waiting | Host ms per step | P99 | Prefill steps filled |")
    print("|---|---|---|---|---|---|---|")
    for profile, answer, backlog in [
        ("TPU", 100, 1000),
        ("TPU", 100, 10000),
        ("TPU", 400, 1000),
        ("CPU", 100, 1000),
        ("CPU", 1, 1000),
    ]:
        got = run(stand_in_engine(profile, samplers), samplers, backlog, answer, steps=2000)
        cells = (
            profile,
            PROFILES[profile][0],
            answer,
            backlog,
            f"{got['mean']:.2f}",
            f"{got['p99']:.2f}",
            f"{got['fill']:.1f}%",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(run_script(main, __doc__))
