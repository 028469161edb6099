"""The same as `jpt bench`."""

import sys

from jetstream_pt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
