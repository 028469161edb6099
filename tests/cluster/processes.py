"""Real `jpt` processes, each with CPU devices of its own."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import SMALL, wait_until

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Process:
    def __init__(self, log, command, model, devices=1, **flags):
        arguments = [f"--{name}={value}" for name, value in {"model_id": model, **SMALL, **flags}.items()]
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                [sys.executable, *command, *arguments],
                cwd=ROOT,
                env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.popen.poll() is not None, 600)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found[found.lastindex or 0]

    def status(self, seconds=300):
        return self.popen.wait(seconds)

    def kill(self):
        self.popen.kill()
        self.popen.wait()
