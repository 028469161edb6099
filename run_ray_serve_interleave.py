"""The same as `jpt serve --use_ray --port=8888`."""

import sys

from jetstream_pt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", "--use_ray", "--port=8888", *sys.argv[1:]]))
