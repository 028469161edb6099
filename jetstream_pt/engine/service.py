"""What every front end holds: warm engines behind a thread-safe `submit`."""

import atexit
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

from jetstream_pt import weights
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.answer import Answer, Sink
from jetstream_pt.engine.jobs import Job, JobMaker
from jetstream_pt.engine.loop import Cancel, EngineLoop, SetWeights, Stop, Submit
from jetstream_pt.engine.routing import Router
from jetstream_pt.engine.startup import start_replicas
from jetstream_pt.engine.stats import Stats, snapshot
from jetstream_pt.errors import EngineError, OverloadedError
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import TokenEvent
from jetstream_pt.text import load_tokenizer

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5
_CLOSE_SECONDS = 30.0


class _Open(NamedTuple):
    answer: Answer
    sample: int
    replica: int


class Service:
    """Each replica has a device thread. One more, the output thread, makes text, calls sinks and watches for hangs."""

    def __init__(self, config: EngineConfig, devices: list[Any] | None = None) -> None:
        started = time.monotonic()
        self.config = config
        self.source = weights.open_model(config)
        self.name = self.source.name
        self.tokenizer = load_tokenizer(self.source.tokenizer_path) if self.source.tokenizer_path else None
        self.replicas, self.samplers = start_replicas(config, self.source, devices)
        self.sizes = self.replicas[0].engine.sizes
        self.slots = self.sizes.slots * len(self.replicas)
        self.max_length = self.sizes.max_length
        self.load_seconds = time.monotonic() - started
        self.failure: EngineError | None = None

        self._jobs = JobMaker(config, self.source, self.tokenizer, self.samplers, self.sizes)
        self._lock = threading.Lock()  # Guards the next four.
        self._open: dict[int, _Open] = {}
        self._router = Router(len(self.replicas), self.sizes.slots)
        self._ended: EngineError | None = None
        self._on_failure: list[Callable[[EngineError], None]] = []
        # Events, or what stopped an engine, or None to close.
        self._outbox: queue.SimpleQueue[list[TokenEvent] | Exception | None] = queue.SimpleQueue()
        self._loops = [EngineLoop(replica.engine, self._outbox.put, self._outbox.put) for replica in self.replicas]
        self._output = threading.Thread(target=self._run_output, name="output", daemon=True)
        self._output.start()
        atexit.register(self.close)  # A step that outlives the interpreter would crash it.

    def prepare(
        self, prompt: str | Sequence[int], params: SamplingParams, *, add_bos: bool = True, jetstream: bool = False
    ) -> Job:
        """Tokenizes and checks a request. It can be slow, so keep it off an event loop."""
        return self._jobs.make(prompt, params, add_bos=add_bos, jetstream=jetstream)

    def submit(self, job: Job, sink: Sink) -> None:
        """`sink` gets each sample's deltas in order, the last with a finish reason, and must not block."""
        answer = Answer(job, self.tokenizer, sink)
        limit = self.config.max_queued_requests
        with self._lock:
            if self._ended:
                raise EngineError(str(self._ended))
            if len(self._open) + len(job.requests) > limit:
                raise OverloadedError(f"{len(self._open)} sequences are open and --max_queued_requests is {limit}")
            replica = self._router.choose(job.requests[0])
            self._router.loads[replica] += len(job.requests)
            for sample, request in enumerate(job.requests):
                self._open[request.id] = _Open(answer, sample, replica)
            self._loops[replica].post(*map(Submit, job.requests, job.constraints))

    def cancel(self, job: Job) -> None:
        with self._lock:
            for request in job.requests:
                if entry := self._open.get(request.id):
                    self._loops[entry.replica].post(Cancel(request.id))

    def update_weights(self, source: weights.ModelSource, tensors: Mapping[str, Any] | None = None) -> int:
        """Swaps weights between two steps and returns their version. If loading fails, nothing has changed."""
        models = [weights.load_model(source, self.config, replica.target, tensors) for replica in self.replicas]
        swaps: list[Future[None]] = [Future() for _ in models]
        for loop, model, swap in zip(self._loops, models, swaps, strict=True):
            loop.post(SetWeights(model, swap))
        for swap in swaps:
            while wait([swap], _WATCH_SECONDS).not_done:
                if self._ended:
                    raise EngineError(str(self._ended))
        return self.replicas[0].engine.weight_version

    def stats(self) -> Stats:
        return snapshot([replica.engine for replica in self.replicas])

    def on_failure(self, callback: Callable[[EngineError], None]) -> None:
        """Calls back once a step has raised or hung, after every open job has had its error."""
        with self._lock:
            failure = self.failure
            if failure is None:
                self._on_failure.append(callback)
        if failure is not None:
            callback(failure)

    def close(self) -> None:
        """Ends open jobs with an error and stops the threads."""
        atexit.unregister(self.close)
        self._outbox.put(None)
        self._output.join()
        for loop in self._loops:
            loop.join(0 if self.failure else _CLOSE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_output(self) -> None:
        failure = None
        try:
            while (item := self._next_output()) is not None:
                if isinstance(item, Exception):
                    raise item
                for event in item:
                    self._deliver(event)
        except EngineError as error:
            failure = error
            logger.error("%s", failure)
        except Exception as error:
            failure = EngineError(f"the engine failed: {type(error).__name__}: {error}".splitlines()[0])
            logger.exception("%s", failure)
        self._end(failure)

    def _next_output(self) -> list[TokenEvent] | Exception | None:
        timeout = self.config.step_timeout
        for loop in self._loops:
            started = loop.step_started
            if started is not None and time.monotonic() - started > timeout:
                return EngineError(f"the engine failed: a step has run for longer than --step_timeout={timeout:g} s")
        try:
            return self._outbox.get(timeout=_WATCH_SECONDS)
        except queue.Empty:
            return []

    def _deliver(self, event: TokenEvent) -> None:
        entry = self._open.get(event.request_id)
        if entry is None:  # A stop string ended it while this token was on its way.
            return
        delta = entry.answer.delta(entry.sample, event)
        if delta.finish_reason:
            with self._lock:
                del self._open[event.request_id]
                self._router.loads[entry.replica] -= 1
            if not event.finish_reason:
                self._loops[entry.replica].post(Cancel(event.request_id))
        try:
            entry.answer.sink(delta)
        except Exception:
            logger.exception("A client's sink raised; its job is cancelled")
            self.cancel(entry.answer.job)

    def _end(self, failure: EngineError | None) -> None:
        with self._lock:
            self._ended = failure or EngineError("the engine has been closed")
            self.failure = failure
            request_ids = list(self._open)
        for loop in self._loops:
            loop.post(Stop())
        for request_id in request_ids:
            self._deliver(TokenEvent(request_id, None, "error", error=self._ended))
        if failure is not None:
            for callback in self._on_failure:
                callback(failure)
