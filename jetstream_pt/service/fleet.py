"""Follows each sequence across the engines: chooses them, moves its pages, and carries on when one is lost."""

from dataclasses import dataclass
from typing import Literal, Protocol

from jetstream_pt.engine import messages as m
from jetstream_pt.engine.stats import Stats
from jetstream_pt.errors import EngineError
from jetstream_pt.request import Request, TokenEvent
from jetstream_pt.sampling import Constraint
from jetstream_pt.service.routing import Router


class Worker(Protocol):
    """An engine, in this process or another."""

    def post(self, *messages: m.Message) -> None: ...

    def stats(self) -> Stats: ...


@dataclass(slots=True)
class _Route:
    request: Request
    constraint: Constraint | None
    prefiller: Worker | None = None  # Set for as long as it has the sequence or its lease.
    decoder: Worker | None = None
    stage: Literal["prefilling", "leased", "moving", "decoding"] = "decoding"
    cancelled: bool = False


class Fleet:
    """Not thread-safe. Without prefill engines a sequence stays on one decode engine from start to end."""

    def __init__(self) -> None:
        self.prefillers: Router[Worker] = Router()
        self.decoders: Router[Worker] = Router()
        self._routes: dict[int, _Route] = {}

    def submit(self, requests: tuple[Request, ...], constraints: tuple[Constraint | None, ...]) -> None:
        """A job's samples go to the same engines, where they share its prompt's pages."""
        self._start([_Route(*pair) for pair in zip(requests, constraints, strict=True)])

    def cancel(self, request_id: int) -> None:
        """The engine that has the sequence answers with its last event."""
        route = self._routes.get(request_id)
        if route and (owner := route.prefiller if route.stage == "prefilling" else route.decoder):
            route.cancelled = True
            owner.post(m.Cancel(request_id))

    def end(self, request_id: int, finished_on: Worker | None = None) -> None:
        """Forgets a sequence, and takes it off every other engine."""
        route = self._routes.pop(request_id, None)
        if route is None:
            return
        for router, worker in ((self.prefillers, route.prefiller), (self.decoders, route.decoder)):
            if worker is not None:
                router.release(worker)
                if worker is not finished_on:
                    worker.post(m.Cancel(request_id))

    def hand_over(self, notice: m.Leased | m.Want | m.Pages) -> None:
        route = self._routes.get(notice.request_id)
        if route is None:
            return
        assert route.decoder
        match notice:
            case m.Leased():
                route.stage = "leased"
                route.decoder.post(m.Receive(route.request, route.constraint, notice))
            case m.Want(request_id, first_page) if route.prefiller:
                route.stage = "moving"
                route.prefiller.post(m.Export(request_id, first_page))
            case m.Want(request_id):
                self._finish_move(route, m.Pages(request_id, None))
            case m.Pages():
                self._finish_move(route, notice)

    def lose(self, worker: Worker, error: EngineError) -> list[TokenEvent]:
        """Returns the last events of the sequences that cannot go on: those that it was decoding."""
        self.prefillers.remove(worker)
        self.decoders.remove(worker)
        failed = []
        for request_id, route in list(self._routes.items()):
            if route.cancelled and worker in (route.prefiller, route.decoder):
                failed.append(TokenEvent(request_id, None, "cancelled"))
            elif route.stage == "prefilling" and worker is route.prefiller:
                self.decoders.release(route.decoder)
                self._start([_Route(route.request, route.constraint)])
            elif route.stage == "prefilling" and worker is route.decoder:
                route.decoder = self.decoders.choose(route.request, 1)
            elif worker is route.decoder:
                failed.append(TokenEvent(request_id, None, "error", error=error))
            elif worker is route.prefiller:
                route.prefiller = None
                if route.stage == "moving":
                    self._finish_move(route, m.Pages(request_id, None))
        return failed

    def _start(self, routes: list[_Route]) -> None:
        first = routes[0].request
        decoder = self.decoders.choose(first, len(routes))
        prefiller = self.prefillers.choose(first, len(routes)) if self.prefillers.loads else None
        for route in routes:
            route.prefiller, route.decoder = prefiller, decoder
            route.stage = "prefilling" if prefiller else "decoding"
            self._routes[route.request.id] = route
        if prefiller:
            # The route keeps an untouched grammar, for the decoder or for a second try.
            prefiller.post(*(m.Submit(r.request, r.constraint and r.constraint.copy(), lease=True) for r in routes))
        else:
            decoder.post(*(m.Submit(route.request, route.constraint) for route in routes))

    def _finish_move(self, route: _Route, pages: m.Pages) -> None:
        assert route.decoder
        self.prefillers.release(route.prefiller)
        route.prefiller, route.stage = None, "decoding"
        route.decoder.post(pages)
