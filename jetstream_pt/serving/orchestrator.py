"""The bridge between an event loop's requests and the engine's threads, shared by both protocols."""

import asyncio
import collections
import contextlib
import copy
import functools
import logging
import re
import time
import uuid
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from jetstream_pt.errors import EngineError, InvalidRequestError, JetstreamError, OverloadedError
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import Delta
from jetstream_pt.serving.generation import Generation
from jetstream_pt.serving.metrics import Metrics
from jetstream_pt.serving.settings import MAX_UNREAD_TOKENS

if TYPE_CHECKING:
    from jetstream_pt.service import Service

__all__ = ["Generation", "Orchestrator", "request_id_from"]

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_LONG_PROMPT = 1 << 16  # Characters or ids; tokenizing so many takes tens of milliseconds.
_OUTCOMES = {InvalidRequestError: "invalid", OverloadedError: "overloaded", EngineError: "unavailable"}


def request_id_from(offered: str | None) -> str:
    """The client's own id if it is fit for a log line and a header, otherwise a new one."""
    return offered if offered and _REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex


class Orchestrator:
    """Admits requests, hands their deltas to readers and accounts for them. Use it from one event loop."""

    def __init__(
        self, service: "Service", *, max_unread_tokens: int = MAX_UNREAD_TOKENS, log_prompts: bool = False
    ) -> None:
        self.service = service
        self.metrics = Metrics(service)
        self._max_unread_tokens = max_unread_tokens
        self._log_prompts = log_prompts
        self._draining = False
        self._preparing = 0
        # Weak, so that an answer whose reader died without `cancel` does not count against the limit for ever.
        self._open: weakref.WeakSet[Generation] = weakref.WeakSet()
        self._unread_bound = 0  # Never below the true total; recounted only when it passes the limit.
        self._inbox: collections.deque[tuple[Generation, Delta]] = collections.deque()
        self._delivery_due = False
        # Grammars and long prompts have their own threads, so that plain requests never queue behind them.
        self._quick = ThreadPoolExecutor(1, "prepare")
        self._slow = ThreadPoolExecutor(4, "prepare-slow")

    @property
    def live(self) -> bool:
        return not self._draining and self.service.failure is None

    @property
    def open_requests(self) -> int:
        return self._preparing + len(self._open)

    async def start(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        *,
        request_id: str,
        add_bos: bool = True,
        jetstream: bool = False,
    ) -> Generation:
        """Queues a request. Raises InvalidRequestError, OverloadedError or, when not live, EngineError."""
        arrived_at, loop = time.monotonic(), asyncio.get_running_loop()
        if self._log_prompts:
            logger.info("request %s prompt %r", request_id, prompt)
        threads = self._slow if params.constrained or len(prompt) > _LONG_PROMPT else self._quick
        prepare = functools.partial(self.service.prepare, prompt, params, add_bos=add_bos, jetstream=jetstream)
        self._preparing += 1
        try:
            self._admit()
            job = await loop.run_in_executor(threads, prepare)
            generation = Generation(job, request_id, arrived_at, self._release)
            self.service.submit(job, functools.partial(self._post, loop, generation))
        except JetstreamError as error:
            self.record_refusal(request_id, error)
            raise
        finally:
            self._preparing -= 1
        self._open.add(generation)
        return generation

    def record_refusal(self, request_id: str, error: JetstreamError) -> None:
        """Counts and logs a request that never started. `start` does so itself for what it raises."""
        outcome = _outcome(error)
        self.metrics.record_outcome(outcome)
        # The message may quote the request, so it stays out of the log unless prompts go there too.
        detail = str(error) if self._log_prompts else getattr(error, "field", None)
        logger.info("request %s %s%s", request_id, outcome, f": {detail!r}" if detail else "")

    def stop_accepting(self) -> None:
        """Fails health and refuses new requests; the open ones go on."""
        self._draining = True

    def abort_open(self, reason: str) -> None:
        """Ends every unfinished request with an EngineError."""
        self._deliver()
        for generation in self._open:
            self._fail(generation, EngineError(reason))

    def close(self) -> None:
        for threads in (self._quick, self._slow):
            threads.shutdown(wait=False, cancel_futures=True)

    def _admit(self) -> None:
        if not self.live:
            raise EngineError(str(self.service.failure or "the server is shutting down"))
        # The engine bounds its own queue, but not the requests before it or the unread answers after it.
        limit = self.service.config.max_queued_requests
        if self.open_requests > limit:
            raise OverloadedError(f"{limit} requests are open, the most that --max_queued_requests allows: retry later")

    def _post(self, loop: asyncio.AbstractEventLoop, generation: Generation, delta: Delta) -> None:
        """Runs on the engine's output thread. A step's deltas share one wake-up of the loop."""
        self._inbox.append((generation, delta))
        if not self._delivery_due:
            self._delivery_due = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, and its readers with it.
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_due = False  # First, so that a delta posted from here on asks for another round.
        tokens = 0
        for _ in range(len(self._inbox)):
            generation, delta = self._inbox.popleft()
            if generation.ended:
                continue
            if delta.finish_reason in ("error", "cancelled"):
                # An error can be shared by many requests, and each raise would lengthen its traceback.
                self._fail(generation, copy.copy(delta.error) or EngineError("the engine has stopped"))
                continue
            if generation.first_token_at is None:
                self._record_first_token(generation, delta)
            tokens += delta.token_id is not None
            self._unread_bound += generation.add(delta)
            if generation.ended:
                self._record_end(generation, "ok")
        self.metrics.generated_tokens.inc(tokens)
        if self._unread_bound > self._max_unread_tokens:
            self._drop_slowest_readers()

    def _drop_slowest_readers(self) -> None:
        self._unread_bound = sum(generation.unread_tokens for generation in self._open)
        while self._unread_bound > self._max_unread_tokens:
            slowest = max(self._open, key=lambda generation: generation.unread_tokens)
            self._unread_bound -= slowest.unread_tokens
            error = OverloadedError(
                f"the client left {slowest.unread_tokens} tokens unread, and the server keeps "
                f"{self._max_unread_tokens} in all (--max_unread_tokens)"
            )
            self._fail(slowest, error)
            slowest.fail(error, drop_unread=True)

    def _fail(self, generation: Generation, error: JetstreamError) -> None:
        if not generation.ended:
            generation.fail(error)
            self.service.cancel(generation.job)
            self._record_end(generation, _outcome(error))

    def _release(self, generation: Generation) -> None:
        self._open.discard(generation)
        if not generation.ended:
            self.service.cancel(generation.job)
            self._record_end(generation, "cancelled")

    def _record_first_token(self, generation: Generation, delta: Delta) -> None:
        generation.first_token_at = time.monotonic()
        if delta.prompt is not None:
            generation.cached_tokens = delta.prompt.cached_tokens
            self.metrics.record_prefill(
                generation.prompt_tokens,
                arrived_at=generation.arrived_at,
                queued_at=generation.queued_at,
                started_at=delta.prompt.started_at,
            )

    def _record_end(self, generation: Generation, outcome: str) -> None:
        now = time.monotonic()
        self.metrics.record_outcome(outcome)
        if outcome == "ok":
            decode_seconds = now - (generation.first_token_at or now)
            self.metrics.record_success(generation.completion_tokens, generation.job.params.n, decode_seconds)
        logger.info(
            "request %s %s: %d tokens in (%d cached), %d out, %.3f s",
            generation.request_id,
            outcome,
            generation.prompt_tokens,
            generation.cached_tokens,
            generation.completion_tokens,
            now - generation.arrived_at,
        )


def _outcome(error: JetstreamError) -> str:
    return next((outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind)), "error")
