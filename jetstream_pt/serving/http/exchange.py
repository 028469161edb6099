"""Runs a request's generations for as long as its client stays connected."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jetstream_pt.errors import InvalidRequestError, JetstreamError
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import Delta
from jetstream_pt.serving.orchestrator import Generation, Orchestrator

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
]


@dataclass(frozen=True)
class Order:
    """What to generate. `wire_names` says what the request called the fields of `params` that it renamed."""

    prompts: Sequence[str | Sequence[int]]
    params: SamplingParams
    add_bos: bool
    jetstream: bool = False
    wire_names: Mapping[str, str] = field(default_factory=dict)


class Exchange(Response):
    """A reply that is worked out while it is sent, and is abandoned as soon as the client hangs up.

    Errors raised before the first byte still reach the application's handlers, and so get their status.
    """

    def __init__(self, orchestrator: Orchestrator, order: Order) -> None:
        super().__init__()
        self._orchestrator = orchestrator
        self.order = order
        self.generations: list[Generation] = []

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the reply, once every generation has been accepted."""
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._run(scope, receive, send))
        hang_up = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            hang_up.cancel()
            for generation in self.generations:
                generation.cancel()

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        order = self.order
        scope["counted"] = True  # From here on the orchestrator records the outcome.
        with renaming(order.wire_names):
            for index, prompt in enumerate(order.prompts):
                request_id = scope["request_id"] + (f"-{index}" if len(order.prompts) > 1 else "")
                self.generations.append(
                    await self._orchestrator.start(
                        prompt, order.params, request_id=request_id, add_bos=order.add_bos, jetstream=order.jetstream
                    )
                )
        await self.answer(scope, receive, send)

    async def consume(self, take: Callable[[int, list[Delta]], Awaitable[None]]) -> None:
        """Hands `take` the deltas that are ready, a prompt at a time, with the index of that prompt's first choice."""

        async def read(first: int, generation: Generation) -> None:
            async for deltas in generation.batches():
                await take(first, deltas)

        if len(self.generations) == 1:
            await read(0, self.generations[0])
            return
        readers = [
            asyncio.create_task(read(index * self.order.params.n, generation))
            for index, generation in enumerate(self.generations)
        ]
        try:
            await asyncio.gather(*readers)
        finally:
            for reader in readers:
                reader.cancel()


@contextlib.asynccontextmanager
async def streaming(
    send: Send, on_error: Callable[[JetstreamError], bytes]
) -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
    """Opens an event stream and yields its writer. The status is spent, so an error becomes the last message."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    last = b""
    try:
        yield lambda body: send({"type": "http.response.body", "body": body, "more_body": True})
    except JetstreamError as error:
        last = on_error(error)
    await send({"type": "http.response.body", "body": last})


@contextlib.contextmanager
def renaming(wire_names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal point at the field as the client spelt it."""
    try:
        yield
    except InvalidRequestError as error:
        name = wire_names.get(error.field or "")
        if name is None:
            raise
        raise InvalidRequestError(f"{name}: {error}", name) from None


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
