"""Warm engines behind a thread-safe `submit`."""

import atexit
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, Self

from jetstream_pt import weights
from jetstream_pt.cluster.identity import model_facts
from jetstream_pt.cluster.remote import Joined, Lost, RemoteWorker
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.compiling import compilations
from jetstream_pt.engine.messages import Output, SetWeights
from jetstream_pt.engine.sizes import Limits, Sizes
from jetstream_pt.engine.stats import Stats, total
from jetstream_pt.errors import ConfigError, EngineError, OverloadedError
from jetstream_pt.models import Model
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import TokenEvent
from jetstream_pt.service.answer import Answer, Sink
from jetstream_pt.service.fleet import Fleet, Worker
from jetstream_pt.service.jobs import Job
from jetstream_pt.service.node import Node
from jetstream_pt.service.roles import follow

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5

_News = list[Output] | Joined | Lost


class Service:
    """Each engine has a device thread. One more, the output thread, makes text, calls sinks and watches for faults.

    Every host of a model runs the same program, and only host 0 has clients. So on the others the constructor
    follows host 0 until that stops, and then exits the process.
    """

    def __init__(self, config: EngineConfig, devices: list[Any] | None = None) -> None:
        started = time.monotonic()
        self._outbox: queue.SimpleQueue[tuple[Worker, _News] | None] = queue.SimpleQueue()  # None closes.
        self._node = node = Node(config, self._hear, devices)
        if node.follows:
            follow(node)
            raise SystemExit(0)
        self.config, self.source, self.name = config, node.source, node.source.name
        self.tokenizer, self.samplers, self.replicas = node.tokenizer, node.samplers, node.replicas
        self.failure: EngineError | None = None

        self._lock = threading.Lock()  # Guards the next four.
        self._open: dict[int, tuple[Answer, int]] = {}  # By request id, with which of its samples that is.
        self._fleet = Fleet()
        self._ended: EngineError | None = None
        self._on_failure: list[Callable[[EngineError], None]] = []

        self._remotes: list[RemoteWorker] = []
        self._prefills: dict[Worker, bool] = {
            loop: replica.prefills for loop, replica in zip(node.loops, self.replicas, strict=True)
        }
        self._output = threading.Thread(target=self._run_output, name="output", daemon=True)
        self._output.start()
        atexit.register(self.close)  # A step that outlives the interpreter would crash it.
        try:
            self._connect_workers()
        except BaseException:
            self.close()
            raise
        limits = [replica.engine.sizes.limits for replica in self.replicas] + [each.limits for each in self._remotes]
        self._limits = Limits(*map(min, zip(*limits, strict=True)))
        self.max_length = self._limits.max_length
        self.slots = sum(worker.stats().slots for worker in self._fleet.decoders.loads)
        self.load_seconds = time.monotonic() - started

    @property
    def sizes(self) -> Sizes:
        """Of the first engine in this process."""
        return self.replicas[0].engine.sizes

    def prepare(
        self, prompt: str | Sequence[int], params: SamplingParams, *, add_bos: bool = True, jetstream: bool = False
    ) -> Job:
        """Tokenizes and checks a request. It can be slow, so keep it off an event loop."""
        return self._node.jobs.make(prompt, params, self._limits, add_bos=add_bos, jetstream=jetstream)

    def submit(self, job: Job, sink: Sink) -> None:
        """`sink` gets each sample's deltas in order, the last with a finish reason, and must not block."""
        answer = Answer(job, self.tokenizer, sink)
        limit = self.config.max_queued_requests
        with self._lock:
            if self._ended:
                raise EngineError(str(self._ended))
            if len(self._open) + len(job.requests) > limit:
                raise OverloadedError(f"{len(self._open)} sequences are open and --max_queued_requests is {limit}")
            for sample, request in enumerate(job.requests):
                self._open[request.id] = answer, sample
            self._fleet.submit(job.requests, job.constraints)

    def cancel(self, job: Job) -> None:
        with self._lock:
            for request in job.requests:
                self._fleet.cancel(request.id)

    def stage_weights(self, source: weights.ModelSource, tensors: Mapping[str, Any] | None = None) -> list[Model]:
        """Loads new weights beside the ones in use, which it leaves alone whether it succeeds or not."""
        if self._node.hosts or any(self._prefills.values()) or self._remotes:
            raise ConfigError("weights cannot be updated across hosts, workers or a separate prefill")
        return [weights.load_model(source, self.config, replica.target, tensors) for replica in self.replicas]

    def commit_weights(self, models: list[Model]) -> int:
        """Swaps staged weights in between two steps, and returns their version."""
        swaps: list[Future[None]] = [Future() for _ in models]
        for loop, model, swap in zip(self._node.loops, models, swaps, strict=True):
            loop.post(SetWeights(model, swap))
        while wait(swaps, _WATCH_SECONDS).not_done:
            if self._ended:
                raise EngineError(str(self._ended))
        return self.replicas[0].engine.weight_version

    def stats(self) -> Stats:
        """Summed over every engine."""
        return total([Stats({}, compilations=compilations()), *(worker.stats() for worker in self._prefills)])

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect_workers(self) -> None:
        if self.config.workers:
            facts, engine_facts = model_facts(self.config, self.source), self._node.engine_facts()
        for flag in ("decode_workers", "prefill_workers"):
            for address in getattr(self.config, flag):
                remote = RemoteWorker(flag, address, facts, engine_facts, self._hear)
                engine_facts = remote.engine_facts
                self._remotes.append(remote)
                self._prefills[remote] = flag == "prefill_workers"
        for worker in self._prefills:
            self._enlist(worker)
        for remote in self._remotes:
            remote.start()

    def _enlist(self, worker: Worker) -> None:
        with self._lock:
            (self._fleet.prefillers if self._prefills[worker] else self._fleet.decoders).add(
                worker, worker.stats().slots
            )

    def _hear(self, worker: Worker, news: _News) -> None:
        self._outbox.put((worker, news))

    def _run_output(self) -> None:
        failure = None
        try:
            while True:
                self._node.check()
                try:
                    item = self._outbox.get(timeout=_WATCH_SECONDS)
                except queue.Empty:
                    continue
                if item is None:
                    break
                self._handle(*item)
        except EngineError as error:
            failure = error
            logger.error("%s", failure)
        except Exception as error:
            failure = EngineError(f"the engine failed: {type(error).__name__}: {error}".splitlines()[0])
            logger.exception("%s", failure)
        self._end(failure)

    def _handle(self, worker: Worker, news: _News) -> None:
        if isinstance(news, Joined):
            self._enlist(worker)
        elif isinstance(news, Lost):
            if list(self._fleet.decoders.loads) == [worker]:
                raise EngineError(f"the engine failed: {news.error}")
            with self._lock:
                failed = self._fleet.lose(worker, news.error)
            for event in failed:
                self._deliver(event, worker)
        else:
            for output in news:
                if isinstance(output, TokenEvent):
                    self._deliver(output, worker)
                else:
                    with self._lock:
                        self._fleet.hand_over(output)

    def _deliver(self, event: TokenEvent, worker: Worker | None) -> None:
        entry = self._open.get(event.request_id)
        if entry is None:  # A stop string ended it while this token was on its way.
            return
        answer, sample = entry
        delta = answer.delta(sample, event)
        if delta.finish_reason:
            with self._lock:
                del self._open[event.request_id]
                self._fleet.end(event.request_id, finished_on=worker if event.finish_reason else None)
        try:
            answer.sink(delta)
        except Exception:
            logger.exception("A client's sink raised; its job is cancelled")
            self.cancel(answer.job)

    def _end(self, failure: EngineError | None) -> None:
        with self._lock:
            self._ended = failure or EngineError("the engine has been closed")
            self.failure = failure
            request_ids = list(self._open)
        for request_id in request_ids:
            self._deliver(TokenEvent(request_id, None, "error", error=self._ended), None)
        for remote in self._remotes:
            remote.close()
        self._node.close(failed=failure is not None)
        if failure is not None:
            for callback in self._on_failure:
                callback(failure)
