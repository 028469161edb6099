"""Has schemathesis test a tiny model's server against its own OpenAPI description: `make test-schemathesis`."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.serving.support import server_process
from tests.tiny import save_tiny_model

# A description cannot say that a prompt must fit the context or a regex must compile, so valid data may be refused.
SKIPPED = "positive_data_acceptance"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="Path of the schemathesis program.")
    parser.add_argument("--examples", default="100", help="Random cases for each route.")
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, log = save_tiny_model(Path(folder, "model")), Path(folder, "log")
        with server_process(model, log, "--api_key=sesame", "--max_cache_length=128") as (server, banner):
            url = re.search(r"HTTP +(\S+)", banner)[1]
            command = [arguments.program.absolute(), "run", f"{url}/openapi.json", "-H", "Authorization: Bearer sesame"]
            command += ["--checks=all", f"--exclude-checks={SKIPPED}", "--continue-on-failure", "--no-shrink"]
            command += [f"--max-examples={arguments.examples}", f"--seed={arguments.seed}", "--request-timeout=120"]
            command += ["--suppress-health-check=all"]  # They judge the generator's speed, not the server.
            failed = subprocess.run(command, cwd=folder, check=False).returncode
            command += ["--mode=positive", "--phases=fuzzing", "--include-method=POST"]
            hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py"))}
            failed |= subprocess.run(command, cwd=folder, env=os.environ | hooks, check=False).returncode
            metrics = httpx.get(f"{url}/metrics", headers={"Authorization": "Bearer sesame"}, trust_env=False).text
            server.terminate()
            status, tracebacks = server.wait(120), log.read_text().count("Traceback")
    outcomes = ", ".join(" ".join(pair) for pair in re.findall(r'_requests_total\S+outcome="(\w+)"} (\d+)', metrics))
    print(f"generating requests: {outcomes}\nserver: {tracebacks} tracebacks, exit status {status}")
    return int(bool(failed or tracebacks or status))


if __name__ == "__main__":
    sys.exit(main())
