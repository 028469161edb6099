"""Sends prompts on a schedule, and times what comes back."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from jetstream_pt.bench.datasets import Prompt


class RequestFailed(Exception):
    """One request failed; the run goes on."""


class Chunk(NamedTuple):
    """One message of an answer."""

    tokens: int = 0  # That it carries, as far as a client can tell.
    text: str = ""
    ids: Sequence[int] = ()
    usage: tuple[int, int] | None = None  # The server's own count of prompt and answer tokens.


class Client(Protocol):
    def stream(self, prompt: Prompt) -> AsyncIterator[Chunk]:
        """The answer's messages, or RequestFailed."""


@dataclass
class Outcome:
    """What became of one request. Times are seconds on one monotonic clock."""

    prompt: Prompt
    sent: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # Of the messages that carried tokens.
    input_tokens: int = 0
    output_tokens: int = 0
    pieces: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    error: str = ""


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """Seconds from the start at which to send: a Poisson process, or all at once for a rate of 0."""
    rng, times = random.Random(seed), [0.0]
    while len(times) < count:
        times.append(times[-1] + (rng.expovariate(rate) if rate else 0.0))
    return times[:count]


async def run_load(
    client: Client,
    prompts: Sequence[Prompt],
    *,
    rate: float = 0.0,
    concurrency: int | None = None,
    seed: int = 0,
    on_done: Callable[[], object] = lambda: None,
) -> list[Outcome]:
    """The outcome of each prompt, in order. A request's clock starts when it is sent, after any wait for a place."""
    places = asyncio.Semaphore(concurrency) if concurrency else contextlib.nullcontext()

    async def send(prompt: Prompt) -> Outcome:
        async with places:
            outcome = await _send(client, prompt)
        on_done()
        return outcome

    start, tasks = time.perf_counter(), []
    async with asyncio.TaskGroup() as group:
        for prompt, offset in zip(prompts, arrival_times(len(prompts), rate, seed), strict=True):
            # Against the start, not the last send, so that a busy client does not lower the rate.
            await asyncio.sleep(start + offset - time.perf_counter())
            tasks.append(group.create_task(send(prompt)))
    return [task.result() for task in tasks]


async def _send(client: Client, prompt: Prompt) -> Outcome:
    outcome, usage = Outcome(prompt, sent=time.perf_counter()), None
    try:
        async for chunk in client.stream(prompt):
            if chunk.tokens:
                outcome.arrivals.append(time.perf_counter())
            outcome.output_tokens += chunk.tokens
            outcome.pieces.append(chunk.text)
            outcome.ids += chunk.ids
            usage = chunk.usage or usage
    except RequestFailed as error:
        outcome.error = " ".join(str(error).split())[:300]
    outcome.ended = time.perf_counter()
    if usage:
        outcome.input_tokens, outcome.output_tokens = usage
    outcome.input_tokens = prompt.length or outcome.input_tokens
    return outcome


def warmup_prompts(prompts: Sequence[Prompt], mode: str) -> list[Prompt]:
    """`sampled` takes the first prompt of each power-of-two length, twice."""
    if mode == "sampled":
        first_of = {((prompt.length or 1) - 1 | 15).bit_length(): prompt for prompt in reversed(prompts)}
        return [*first_of.values()] * 2
    return list(prompts) if mode == "full" else []
