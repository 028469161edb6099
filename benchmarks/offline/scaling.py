"""A batch job's memory and time at ten times the rows, around an engine that only echoes; and packing at scale.

Run it from the repository's root: python -m benchmarks.offline.scaling
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jetstream_pt.cli.flags import parse
from jetstream_pt.cli.main import run_script
from jetstream_pt.config import EngineConfig, Settings, setting
from jetstream_pt.offline.batch import run_batch
from jetstream_pt.offline.packing import Packing
from jetstream_pt.offline.settings import BatchConfig


@dataclass(frozen=True, kw_only=True)
class Sizes(Settings):
    """How much to run."""

    rows: int = setting(10_000, "Rows of the smaller job.", low=1)
    sequences: int = setting(1_000_000, "Sequences to pack.", low=1)


def job(rows: int, suffix: str) -> tuple[float, float]:
    """CPU seconds, and the process's peak memory in MiB."""
    import jetstream_pt.offline.llm  # noqa: F401  Imports are not timed.
    from tests.offline.stand_in import echo

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        with source.open("w") as file:
            for number in range(rows):
                print(json.dumps({"id": f"row-{number}", "prompt": f"question {number} " * 25}), file=file)
        started = time.process_time()
        summary = run_batch(
            EngineConfig(model_id="echo"), BatchConfig(input=source, output=f"{folder}/o{suffix}"), echo
        )
        assert summary[:2] == (rows, 0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return time.process_time() - started, peak


def main(argv: list[str]) -> int:
    (sizes,) = parse(argv, Sizes)
    print("| Output | Rows | CPU seconds | Peak memory, MiB |\n|---|---:|---:|---:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for suffix in (".jsonl", ".parquet"):
            for rows in (sizes.rows, 10 * sizes.rows):
                seconds, peak = fresh.submit(job, rows, suffix).result()
                print(f"| {suffix} | {rows:,} | {seconds:.1f} | {peak:.0f} |", flush=True)

    print("\n| Sequences | Budget | CPU seconds | Efficiency |\n|---:|---:|---:|---:|")
    for budget in (4096, 32768):
        lengths = np.clip(np.random.default_rng(0).lognormal(np.log(400), 1, sizes.sequences), 1, budget).astype(int)
        started = time.process_time()
        packing = Packing(lengths, budget, ranks=8)
        print(f"| {len(lengths):,} | {budget:,} | {time.process_time() - started:.1f} | {packing.efficiency:.3%} |")
    return 0


if __name__ == "__main__":
    sys.exit(run_script(main, __doc__))
