"""Prints the table in docs/tpu.md: our figures on a simulated v6e, beside their targets. Nothing here runs on a TPU.

    python benchmarks/tpu_cycles.py --peer=.venv-tpu-inference/bin/python

It needs libtpu 0.0.53, and so Python 3.12. The exit status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jetstream_pt import weights
from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import JetstreamError
from jetstream_pt.planning import simulator
from jetstream_pt.planning.fit import fit
from jetstream_pt.planning.slices import find_slice
from jetstream_pt.planning.step_time import PARTS, StepTime, Workload, step_time

SLICE, LENGTH, PROMPT_LENGTH = find_slice("v6e-4"), 2048, 1024
STEP_TARGETS_MS = {64: 7.5, 256: 19}

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
QWEN3_8B = _QWEN3 | {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
}
QWEN3_30B_A3B = _QWEN3 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


class Row(NamedTuple):
    cell: str
    figure: float | None  # None if it needs the peer, which was not given.
    target: float
    unit: str
    higher_is_better: bool = False

    @property
    def missed(self) -> bool:
        return self.figure is not None and (
            self.figure < self.target if self.higher_is_better else self.figure > self.target
        )

    def __str__(self) -> str:
        target = f"{'at least' if self.higher_is_better else 'at most'} {self.target:g}"
        if self.figure is None:
            return f"| {self.cell} | needs `--peer` | {target} | |"
        return f"| {self.cell} | {self.figure:.2f} {self.unit} | {target} | {'**no**' if self.missed else 'yes'} |"


def attention_rows(report: dict[str, Any]) -> Iterator[Row]:
    """Reads the output of `tpu_attention.py --json`."""
    speeds = {
        call["cell"]: call["peer_cycles"] / call["ours_cycles"] for call in report["calls"] if call["peer_cycles"]
    }
    peer, cells = "x tpu-inference's speed", len(report["calls"])
    mean = statistics.geometric_mean(speeds.values()) if speeds else None
    yield Row(f"Attention with its KV write, the geometric mean of {cells} cells", mean, 1.1, peer, True)
    yield Row("The worst of them", min(speeds.values(), default=None), 1, peer, True)
    for cell, speed in speeds.items():
        if speed < 1:
            yield Row(f"Lost: {cell}", speed, 1, peer, True)
    yield Row("A prompt of 1,024 tokens", speeds.get("a prompt of 1,024"), 1, peer, True)
    slopes = {(row["kv_heads"], row["cache"]): row for row in report["one_more_sequence"]}
    for kv_heads, heads, target in ((2, "two KV heads", 1.2), (1, "one KV head", 1.4)):
        floats, ints = slopes[kv_heads, "bfloat16"], slopes[kv_heads, "int8"]
        ratio = floats["ours_cycles"] / floats["floor_cycles"]
        yield Row(f"One more decode at 1,536 keys, {heads} on a chip", ratio, target, "x the HBM floor")
        yield Row("The same with an int8 cache", ints["ours_cycles"] / floats["ours_cycles"], 0.7, "x bfloat16's time")


def described(architecture: dict[str, Any], folder: str, **flags: Any) -> EngineConfig:
    Path(folder, "config.json").write_text(json.dumps(architecture))
    return EngineConfig(model_id=folder, **flags)


def decode_step(streams: int) -> StepTime:
    with tempfile.TemporaryDirectory() as folder:
        config = described(QWEN3_8B, folder, batch_size=streams)
        return step_time(Workload(config, SLICE, LENGTH, PROMPT_LENGTH), "decode")


def expert_weights_gib() -> float:
    with tempfile.TemporaryDirectory() as folder:
        config = described(QWEN3_30B_A3B, folder)
        return fit(config, weights.open_model(config, config_only=True), SLICE, LENGTH).weight_bytes / 2**30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    attention = parser.add_mutually_exclusive_group()
    attention.add_argument("--peer", help="The Python that has tpu-inference.")
    attention.add_argument("--attention", type=Path, help="Saved output of `tpu_attention.py --json`, to use instead.")
    arguments = parser.parse_args()
    try:
        simulator.require_simulator()
    except JetstreamError as error:
        raise SystemExit(str(error)) from None
    command = [sys.executable, str(Path(__file__).with_name("tpu_attention.py")), "--json"]
    command += [f"--peer={arguments.peer}"] if arguments.peer else []
    report = json.loads(arguments.attention.read_text() if arguments.attention else subprocess.check_output(command))

    rows = list(attention_rows(report))
    steps = {streams: decode_step(streams) for streams in STEP_TARGETS_MS}
    for streams, step in steps.items():
        cell = f"Qwen3-8B on v6e-4, a decode step of {step.load.sequences} streams"
        rows.append(Row(cell, 1e3 * step.seconds, STEP_TARGETS_MS[streams], "ms"))
    gib = simulator.run(expert_weights_gib, simulate=False)
    rows.append(Row("Qwen3-30B-A3B on v6e-4, weights on a chip", gib, 14.5, "GiB"))
    print("| Simulated v6e | Ours | Target | Met |\n|---|---|---|---|", *rows, sep="\n")

    print(f"\n| Simulated ms (floor) | {' | '.join(PARTS).title()} |\n|---|{'---:|' * len(PARTS)}")
    for streams, step in steps.items():
        costs = (f"{1e3 * cost.seconds:.2f} ({1e3 * cost.floor_seconds:.2f})" for cost in step.parts.values())
        print(f"| {streams} streams | {' | '.join(costs)} |")
    return int(any(row.missed for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
