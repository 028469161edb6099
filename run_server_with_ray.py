"""The same as `jpt serve --use_ray`."""

import sys

from jetstream_pt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", "--use_ray", *sys.argv[1:]]))
