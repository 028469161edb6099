"""The same as `jpt interactive`."""

import sys

from jetstream_pt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["interactive", *sys.argv[1:]]))
