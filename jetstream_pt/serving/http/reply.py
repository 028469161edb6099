"""What OpenAI's two generating routes share: the envelope, usage and server-sent events."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.request import Delta
from jetstream_pt.serving.http.errors import to_http
from jetstream_pt.serving.http.exchange import Exchange, Order, streaming
from jetstream_pt.serving.http.schemas import GenerationRequest, StreamOptions
from jetstream_pt.serving.orchestrator import Orchestrator

MAX_UNSTREAMED_LOGPROBS = 2_000_000  # An unstreamed reply is held whole, at some hundred bytes apiece.


class Choice:
    """One choice of a reply. Streamed or not it is fed the same way, so the two cannot come to differ."""

    def __init__(self) -> None:
        self.shared: dict[str, Any] = {}  # Fields that belong in the envelope, sent with the first token.

    def feed(self, delta: Delta) -> None:
        raise NotImplementedError

    def take(self, streamed: bool) -> dict[str, Any] | None:
        """The wire form of what was fed since the last call; None if there is nothing to tell."""
        raise NotImplementedError


class Reply(Exchange):
    """A completion or a chat completion."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        order: Order,
        request: GenerationRequest,
        make_choice: Callable[[int, Sequence[int]], Choice],
        *,
        chat: bool,
    ) -> None:
        super().__init__(orchestrator, order)
        self._model = orchestrator.service.name
        self._streamed = bool(request.stream)
        self._options = request.stream_options
        self._make_choice = make_choice
        self._chat = chat
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        prompts = [generation.job.prompt_ids for generation in self.generations]
        self._prompt_tokens = sum(map(len, prompts))
        n = self.order.params.n
        choices = [self._make_choice(index, prompts[index // n]) for index in range(n * len(prompts))]
        chat_kind = "chat.completion.chunk" if self._streamed else "chat.completion"
        envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{scope['request_id']}",
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": self._model,
        }
        if self._streamed:
            await self._stream(envelope, choices, self._options or StreamOptions.model_construct(), send)
        else:
            body = await self._collect(envelope, choices)
            await Response(to_json(body), media_type="application/json")(scope, receive, send)

    async def _stream(
        self, envelope: dict[str, Any], choices: list[Choice], options: StreamOptions, send: Send
    ) -> None:
        def opening(shared: dict[str, Any]) -> bytes:
            return b'data: %b,"choices":[' % to_json(envelope | shared)[:-1]

        # The envelope is serialized once; a token then costs one small dict.
        head = opening({})
        tail = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"
        continuous = options.continuous_usage_stats

        def usage_tail() -> bytes:
            return b'],"usage":%b}\n\n' % to_json(self._usage())

        async with streaming(send, lambda error: b"data: %b\n\n" % to_http(error).body()) as write:

            async def take(first: int, deltas: list[Delta]) -> None:
                events = []
                for delta in deltas:
                    self._count(delta)
                    choice = choices[first + delta.sample]
                    choice.feed(delta)
                    if chunk := choice.take(True):
                        start = head if delta.prompt is None else opening(choice.shared)
                        events += [start, to_json(chunk), usage_tail() if continuous else tail]
                if events:
                    await write(b"".join(events))

            await self.consume(take)
            await write((head + usage_tail() if options.include_usage else b"") + b"data: [DONE]\n\n")

    async def _collect(self, envelope: dict[str, Any], choices: list[Choice]) -> dict[str, Any]:
        params, held = self.order.params, 0

        async def take(first: int, deltas: list[Delta]) -> None:
            nonlocal held
            for delta in deltas:
                if delta.logprob:
                    held += 1 + len(delta.logprob.top)
                if delta.prompt and delta.prompt.logprobs:
                    held += len(delta.prompt.logprobs) * (1 + (params.prompt_logprobs or 0))
                if held > MAX_UNSTREAMED_LOGPROBS:
                    message = f"an unstreamed reply holds at most {MAX_UNSTREAMED_LOGPROBS} log-probabilities"
                    raise InvalidRequestError(f"{message}; stream it or ask for fewer", "logprobs")
                self._count(delta)
                choices[first + delta.sample].feed(delta)

        await self.consume(take)
        whole = [choice.take(False) for choice in choices]
        return {**envelope, **choices[0].shared, "choices": whole, "usage": self._usage()}

    def _count(self, delta: Delta) -> None:
        self._completion_tokens += delta.token_id is not None
        if delta.prompt is not None and delta.sample == 0:  # A prompt counts once, whatever n is.
            self._cached_tokens += delta.prompt.cached_tokens

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
