import sys

from jetstream_pt.cli.main import main

sys.exit(main())
