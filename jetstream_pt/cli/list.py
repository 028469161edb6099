"""`jpt list`."""

import sys

from jetstream_pt.cli.flags import parse


def main(argv: list[str]) -> int:
    parse(argv)
    from jetstream_pt.models.catalog import HUB_IDS
    from jetstream_pt.models.families import FAMILIES

    print("\n".join(HUB_IDS))
    print(f"--model_id also takes any hub id or folder of these types: {', '.join(FAMILIES)}", file=sys.stderr)
    return 0
