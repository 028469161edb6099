"""What the links cost over loopback, and what a separate prefill does for streams. Takes the engine's flags."""

import dataclasses
import multiprocessing
import os
import queue
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from jetstream_pt.bench.steps import RandomPrompts
from jetstream_pt.cli.flags import parse
from jetstream_pt.cli.main import run_script
from jetstream_pt.cluster.link import Link
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine import messages as m
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import Request
from jetstream_pt.service import Service

STREAMS, ANSWER, LONG_PROMPT, SECONDS_BETWEEN_PROMPTS = 4, 160, 512, 2.0


def acknowledge(address: tuple[str, int]) -> None:
    link = Link(socket.create_connection(address))
    while link.receive() is not None:
        link.send(())


def measure_link() -> None:
    request = Request(1, tuple(range(1000)), SamplingParams(temperature=0.8, seed=1), 100, frozenset({2}))
    part = {name: np.ones((32, 1, 128, 8, 256), np.int8) for name in "kv"}  # 128 tokens of Llama 3 8B.
    with socket.create_server(("127.0.0.1", 0)) as server:
        peer = multiprocessing.get_context("spawn").Process(target=acknowledge, args=(server.getsockname(),))
        peer.start()
        link = Link(server.accept()[0])

    def round_trip(batch: tuple, count: int) -> tuple[float, float]:
        times, cpu = [], time.process_time()
        for _ in range(count):
            started = time.perf_counter()
            link.send(batch)
            link.receive()
            times.append(time.perf_counter() - started)
        return statistics.median(times), (time.process_time() - cpu) / count

    for name, batch in (("no message", ()), ("a 1,000-token request", (m.Submit(request),))):
        seconds, cpu = round_trip(batch, 1000)
        print(f"Broadcast with {name}: {1e6 * seconds:.0f} us there and back, {1e6 * cpu:.0f} us of host 0's CPU")
    seconds, _ = round_trip((m.Pages(1, (part,) * 8),), 7)
    print(f"Pages over a link: {8 * sum(array.nbytes for array in part.values()) / seconds / 1e9:.2f} GB/s")
    link.send(None)
    peer.join()


def measure_streams(service: Service, name: str) -> None:
    """A few streams decode while long prompts keep arriving."""
    prompts, arrivals = RandomPrompts(), queue.SimpleQueue()

    def submit(prompt: list[int], max_tokens: int, key: int) -> object:
        job = service.prepare(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True), jetstream=True)
        service.submit(job, lambda delta: arrivals.put((key, time.perf_counter())))
        return job

    for stream, prompt in enumerate(prompts(STREAMS, 16)):
        submit(prompt, ANSWER, stream)
    times: dict[int, list[float]] = {stream: [] for stream in range(STREAMS)}
    long_jobs, due = [], time.perf_counter() + 0.5
    while any(len(each) < ANSWER for each in times.values()):
        key, at = arrivals.get()
        if key in times:
            times[key].append(at)
        if at > due:
            long_jobs.append(submit(prompts(1, LONG_PROMPT)[0], 2, -1))
            due += SECONDS_BETWEEN_PROMPTS
    gaps = np.concatenate([np.diff(each[1:]) for each in times.values()]) * 1e3
    tpot = [1e3 * (each[-1] - each[0]) / (ANSWER - 1) for each in times.values()]
    cells = np.percentile(tpot, 99), np.median(gaps), np.percentile(gaps, 99)
    print(f"| {name} | {' | '.join(f'{cell:.0f}' for cell in cells)} |", flush=True)


@contextmanager
def prefill_worker(argv: list[str], core: int) -> Iterator[str]:
    command = [sys.executable, "-m", "jetstream_pt.cli", "worker", "--listen=127.0.0.1:0", *argv]
    with subprocess.Popen(["taskset", "-c", str(core), *command], stdout=subprocess.PIPE, text=True) as worker:
        try:
            yield worker.stdout.readline().split()[-1]
        finally:
            worker.terminate()


def main(argv: list[str]) -> int:
    (config,) = parse(argv, EngineConfig)
    measure_link()
    first, second, *_ = sorted(os.sched_getaffinity(0))
    print("| Two cores | P99 TPOT, ms | Median gap between tokens | P99 gap |\n|---|---|---|---|")
    os.sched_setaffinity(0, {first, second})
    with Service(dataclasses.replace(config, cpu_threads=2)) as service:
        measure_streams(service, "One engine on both")
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {first})
    with (
        prefill_worker([*argv, "--cpu_threads=1"], second) as address,
        Service(dataclasses.replace(config, cpu_threads=1, prefill_workers=(address,))) as service,
    ):
        measure_streams(service, "Prefill on one, decode on the other")
    return 0


if __name__ == "__main__":
    sys.exit(run_script(main, __doc__))
