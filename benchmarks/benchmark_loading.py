"""Time to load a model's weights, and the memory that loading takes beyond them. Takes the engine's flags."""

import resource
import sys
import time

import jax
import psutil

from jetstream_pt import kernels, weights
from jetstream_pt.cli.flags import parse
from jetstream_pt.cli.main import run_script
from jetstream_pt.config import EngineConfig

MIB = 1 << 20


def main(argv: list[str]) -> int:
    (config,) = parse(argv, EngineConfig)
    source, target = weights.open_model(config), kernels.pick_target(jax.devices(), config)
    if source.fetch_weights:
        source.fetch_weights()
    resident, start = psutil.Process().memory_info().rss, time.perf_counter()
    model = jax.block_until_ready(weights.load_model(source, config, target))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    print(
        f"{seconds:.1f} s; weights {size / MIB:,.0f} MiB; peak growth of the process {(peak - resident) / MIB:,.0f} MiB"
    )
    return 0


if __name__ == "__main__":
    sys.exit(run_script(main, __doc__))
