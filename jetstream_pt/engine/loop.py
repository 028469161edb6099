"""The one thread that drives an engine. Everything else reaches it by message."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from jetstream_pt.engine import messages as m
from jetstream_pt.engine.engine import Engine
from jetstream_pt.engine.stats import Stats, snapshot
from jetstream_pt.errors import EngineError

logger = logging.getLogger(__name__)


class EngineLoop:
    """Alternates between a batch of messages and a step.

    Across hosts, every loop must see the same batches. The first host's passes each one, even if empty, to `relay`;
    the others are `paced`: they take one step for each batch posted.
    """

    def __init__(
        self,
        engine: Engine,
        deliver: Callable[["EngineLoop", list[m.Output]], None],
        *,
        step_timeout: float,
        relay: Callable[[list[m.Message]], None] | None = None,
        paced: bool = False,
    ) -> None:
        self.engine = engine
        self._deliver = deliver
        self._step_timeout = step_timeout
        self._relay = relay
        self._paced = paced
        self._busy_since: float | None = None
        self._failure: EngineError | None = None
        self._inbox: queue.SimpleQueue[tuple[m.Message, ...]] = queue.SimpleQueue()
        # A daemon, because a hung device must not keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def post(self, *messages: m.Message) -> None:
        """Messages posted together are seen by the same step."""
        self._inbox.put(messages)

    def stats(self) -> Stats:
        return snapshot(self.engine)

    def check(self) -> None:
        """Raises if a step has failed or hung."""
        if self._failure:
            raise self._failure
        since, timeout = self._busy_since, self._step_timeout
        if since is not None and time.monotonic() - since > timeout:
            raise EngineError(f"the engine failed: a step has run for longer than --step_timeout={timeout:g} s")

    def join(self, timeout: float) -> bool:
        """Whether the thread has ended."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while self._turn(self._receive()):
                self._busy_since = None
        except Exception as error:
            logger.exception("A step raised")
            self._failure = EngineError(f"the engine failed: {type(error).__name__}: {error}".splitlines()[0])
            self._deliver(self, [])  # Wakes whoever calls `check`.
        self._busy_since = None

    def _receive(self) -> list[m.Message]:
        if self._paced:
            return list(self._inbox.get())
        batch = [] if self.engine.busy else list(self._inbox.get())
        for _ in range(self._inbox.qsize()):
            batch += self._inbox.get()
        if self._relay:
            self._relay(batch)
        return batch

    def _turn(self, batch: list[m.Message]) -> bool:
        """False once told to stop."""
        self._busy_since = time.monotonic()
        engine = self.engine
        for message in batch:
            match message:
                case m.Submit(request, constraint, lease):
                    engine.submit(request, constraint, lease=lease)
                case m.Cancel(request_id):
                    self._say(engine.cancel(request_id))
                case m.CancelAll():
                    for request_id in list(engine.scheduler.sequences):
                        engine.cancel(request_id)
                    self._deliver(self, [])
                case m.Receive(request, constraint, leased):
                    engine.receive(request, constraint, leased)
                case m.Export(request_id, first_page):
                    self._say(engine.export(request_id, first_page))
                case m.Pages():
                    engine.insert_pages(message)
                case m.SetWeights(model, done):
                    engine.set_weights(model)
                    done.set_result(None)
                case m.Stop():
                    engine.settle()
                    return False
        outputs: list[m.Output] = [*engine.step(), *engine.take_notices()]
        if outputs:
            self._deliver(self, outputs)
        return True

    def _say(self, output: m.Output | None) -> None:
        if output is not None:
            self._deliver(self, [output])
