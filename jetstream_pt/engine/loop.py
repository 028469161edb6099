"""The one thread that drives an engine. Everything else reaches it by message."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from jetstream_pt.engine.engine import Engine
from jetstream_pt.models import Model
from jetstream_pt.request import Request, TokenEvent
from jetstream_pt.sampling import Constraint


class Submit(NamedTuple):
    request: Request
    constraint: Constraint | None = None


class Cancel(NamedTuple):
    request_id: int


class SetWeights(NamedTuple):
    model: Model
    done: Future[None]


class Stop(NamedTuple):
    pass


Message = Submit | Cancel | SetWeights | Stop


class EngineLoop:
    def __init__(
        self, engine: Engine, deliver: Callable[[list[TokenEvent]], None], fail: Callable[[Exception], None]
    ) -> None:
        self.engine = engine
        self.step_started: float | None = None  # For the watchdog; None between steps.
        self._deliver = deliver
        self._fail = fail
        self._inbox: queue.SimpleQueue[list[Message]] = queue.SimpleQueue()
        # A daemon, because a hung device must not keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def post(self, *messages: Message) -> None:
        """Messages posted together are seen by the same step."""
        self._inbox.put(list(messages))

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            while self._apply_messages():
                self.step_started = time.monotonic()
                events = self.engine.step()
                self.step_started = None
                if events:
                    self._deliver(events)
            self.engine.settle()
        except Exception as error:
            self._fail(error)

    def _apply_messages(self) -> bool:
        """False once told to stop."""
        for message in self._receive(wait=not self.engine.busy):
            match message:
                case Submit(request, constraint):
                    self.engine.submit(request, constraint)
                case Cancel(request_id):
                    if event := self.engine.cancel(request_id):
                        self._deliver([event])
                case SetWeights(model, done):
                    self.engine.set_weights(model)
                    done.set_result(None)
                case Stop():
                    return False
        return True

    def _receive(self, *, wait: bool) -> Iterator[Message]:
        if wait:
            yield from self._inbox.get()
        for _ in range(self._inbox.qsize()):
            yield from self._inbox.get()
