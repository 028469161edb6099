"""Our TPU attention kernel beside tpu-inference's, in cycles of a simulated v6e. Nothing here runs on a TPU.

    python benchmarks/tpu_attention.py --peer=.venv-tpu-inference/bin/python [--json] [--sweep]

A figure is a whole call with its KV write, simulated at its full size, with every operation floored at the time that
its bytes take. Ours is charged the bytes that it really moves, and the peer only the least that any kernel must.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks.attention import ours  # noqa: E402
from benchmarks.attention.cells import CELLS, Cell, same  # noqa: E402
from jetstream_pt.errors import JetstreamError  # noqa: E402
from jetstream_pt.planning import simulator  # noqa: E402

FEW, MORE = 32, 64  # The cost of one more sequence is the slope between these many.


def whole_calls(names: list[str], peer: str | None, sweep: bool) -> list[dict[str, Any]]:
    theirs = {}
    if peer:
        command = [peer, "-m", "benchmarks.attention.peer", *["--sweep"] * sweep, *names]
        theirs = json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    results = simulator.run(ours.each, [CELLS[name] for name in names])
    return [
        {
            "cell": name,
            "heads": "{}/{} x {}".format(*CELLS[name][:3]),
            "ours_cycles": result.cycles,
            "ours_unfloored_cycles": result.unfloored,
            "peer_cycles": theirs.get(name),
            "floor_cycles": round(ours.floor(CELLS[name])),
        }
        for name, result in zip(names, results, strict=True)
    ]


def one_more_sequence() -> list[dict[str, Any]]:
    rows = []
    for kv_heads, quantized in ((2, False), (1, False), (2, True), (1, True)):
        cells = [Cell(8, kv_heads, 128, same(count, 1536), quantized) for count in (FEW, MORE)]
        few, more = simulator.run(ours.each, cells)
        slopes = {
            "ours_cycles": max(more.unfloored - few.unfloored, more.moving - few.moving),
            "ours_unfloored_cycles": more.unfloored - few.unfloored,
            "floor_cycles": cells[1].reading - cells[0].reading,
        }
        cache = "int8" if quantized else "bfloat16"
        rows.append({"kv_heads": kv_heads, "cache": cache} | {k: round(v / (MORE - FEW)) for k, v in slopes.items()})
    return rows


def print_tables(calls: list[dict[str, Any]], slopes: list[dict[str, Any]]) -> None:
    print("| Simulated v6e cycles | Heads | Floor | Ours | tpu-inference | Our speed |\n|---|---|---:|---:|---:|---:|")
    for row in calls:
        peer = row["peer_cycles"]
        beside = f"{peer:,} | {peer / row['ours_cycles']:.2f} x" if peer else " | "
        print(f"| {row['cell']} | {row['heads']} | {row['floor_cycles']:,} | {row['ours_cycles']:,} | {beside} |")
    if speeds := [row["peer_cycles"] / row["ours_cycles"] for row in calls if row["peer_cycles"]]:
        print(f"| Geometric mean | | | | | {statistics.geometric_mean(speeds):.2f} x |")
    print("\n| One more decode at 1,536 keys | HBM floor | Ours | Before flooring |\n|---|---:|---:|---:|")
    for row in slopes:
        figures = " | ".join(f"{row[key]:,}" for key in ("floor_cycles", "ours_cycles", "ours_unfloored_cycles"))
        print(f"| 8/{row['kv_heads']} x 128, {row['cache']} | {figures} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", help="The Python that has tpu-inference. Without it, only our kernel is simulated.")
    parser.add_argument("--sweep", action="store_true", help="Search for the peer's best block sizes anew.")
    parser.add_argument("--cells", nargs="*", choices=CELLS, default=list(CELLS), metavar="NAME")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.sweep and not arguments.peer:
        parser.error("--sweep needs --peer")
    try:
        simulator.require_simulator()
    except JetstreamError as error:
        raise SystemExit(str(error)) from None
    if arguments.peer and not shutil.which(ROOT / arguments.peer) and not shutil.which(arguments.peer):
        parser.error(f"there is no {arguments.peer}; `make tpu-cycles` makes an environment with tpu-inference")
    calls, slopes = whole_calls(arguments.cells, arguments.peer, arguments.sweep), one_more_sequence()
    if arguments.json:
        print(json.dumps({"version": 1, "calls": calls, "one_more_sequence": slopes}))
    else:
        print_tables(calls, slopes)


if __name__ == "__main__":
    main()
