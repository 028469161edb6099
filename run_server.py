"""The same as `jpt serve`."""

import sys

from jetstream_pt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
