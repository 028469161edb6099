"""`jpt bench`: the serving client."""

import asyncio

from jetstream_pt.bench.settings import ClientConfig, DatasetConfig, RunConfig
from jetstream_pt.cli.flags import parse


def main(argv: list[str]) -> int:
    configs = parse(argv, ClientConfig, DatasetConfig, RunConfig)
    from jetstream_pt.bench.run import run

    return 0 if asyncio.run(run(*configs)) else 1
