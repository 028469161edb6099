"""Seconds from launching `jpt serve` to its ready line, with a cold compile cache and a warm one. Takes its flags."""

import statistics
import subprocess
import sys
import tempfile
import time

WARM_RUNS = 3


def seconds_to_ready(flags: list[str], cache: str) -> float:
    command = [sys.executable, "-m", "jetstream_pt.cli", "serve", "--port=0", "--http_port=0", *flags]
    started = time.perf_counter()
    with subprocess.Popen(
        [*command, f"--internal_jax_compilation_cache_dir={cache}"], stdout=subprocess.PIPE
    ) as server:
        ready = any(line.startswith(b"Started") for line in server.stdout)
        seconds = time.perf_counter() - started
        server.terminate()
    return seconds if ready else sys.exit("the server did not start")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cold, *warm = (seconds_to_ready(sys.argv[1:], folder) for _ in range(1 + WARM_RUNS))
    print(f"cold {cold:.1f} s; warm {statistics.median(warm):.1f} s ({min(warm):.1f} to {max(warm):.1f})")
