"""Processes with an engine and no clients: a host that follows host 0, and a worker that a server drives."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable

from jetstream_pt.cluster.identity import model_facts
from jetstream_pt.cluster.link import Link, LinkLostError, listen, split_address
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine import messages as m
from jetstream_pt.engine.compiling import compilations
from jetstream_pt.engine.loop import EngineLoop
from jetstream_pt.engine.stats import Stats
from jetstream_pt.errors import ConfigError, EngineError
from jetstream_pt.service.node import Node

logger = logging.getLogger(__name__)

# Schedulers signal every host at once. A follower keeps stepping for this long, so that host 0 can drain.
FOLLOWER_GRACE_SECONDS = 26
_POLL_SECONDS = 0.25


def follow(node: Node) -> None:
    """Returns when host 0 stops, and raises if it, or any other host, fails."""
    stop = _on_sigterm()
    logger.info("Following host 0")
    deadline, failed = None, True
    try:
        while not node.loops[0].join(_POLL_SECONDS):
            node.check()
            deadline = deadline or (time.monotonic() + FOLLOWER_GRACE_SECONDS if stop.is_set() else None)
            if deadline and time.monotonic() > deadline:
                raise EngineError(f"terminated: host 0 did not stop within {FOLLOWER_GRACE_SECONDS} s of the signal")
        node.check()
        failed = False
    finally:
        node.close(failed=failed)


def run_worker(config: EngineConfig, address: str, announce: Callable[[str], None]) -> None:
    """Serves one server at a time until SIGTERM. Whether it prefills or decodes is the server's choice."""
    host, port = split_address("listen", address)
    if config.shard_on_batch or config.data_parallel_size > 1 or config.is_disaggregated or config.workers:
        raise ConfigError("a worker is one engine: replicas, --is_disaggregated and workers are flags of the server")
    sessions = _Sessions()
    node = Node(config, sessions.deliver, is_worker=True)
    if node.follows:
        return follow(node)
    stop, failed = _on_sigterm(), True
    try:
        with listen("listen", host, port) as server:
            threading.Thread(target=sessions.accept, args=(node, server), name="accept", daemon=True).start()
            announce(f"{host}:{server.getsockname()[1]}")
            while not stop.wait(_POLL_SECONDS):
                node.check()
                sessions.report(node.loops[0])
        failed = False
    finally:
        node.close(failed=failed)


class _Sessions:
    """When a server goes, all that it left is cancelled, leases included, before another is let in."""

    def __init__(self) -> None:
        self._link: Link | None = None
        self._turn = threading.Lock()
        self._cleared = threading.Event()

    def deliver(self, _: EngineLoop, outputs: list[m.Output]) -> None:
        if not outputs:
            self._cleared.set()
        elif link := self._link:
            link.send(outputs)

    def report(self, loop: EngineLoop) -> None:
        if link := self._link:
            link.send(_stats(loop))

    def accept(self, node: Node, server: socket.socket) -> None:
        facts = model_facts(node.config, node.source), node.engine_facts()
        while True:
            try:
                link = Link(server.accept()[0])
            except OSError:
                if server.fileno() < 0:
                    return
                time.sleep(_POLL_SECONDS)  # Out of file descriptors, say.
                continue
            threading.Thread(target=self._greet, args=(node, link, facts), name="session", daemon=True).start()

    def _greet(self, node: Node, link: Link, facts: tuple) -> None:
        try:
            link.receive()
            with self._turn:
                self._serve(node, link, facts)
        except LinkLostError:
            pass  # A probe, or a server that has gone and was logged.
        finally:
            link.close()

    def _serve(self, node: Node, link: Link, facts: tuple) -> None:
        loop = node.loops[0]
        link.send((*facts, loop.engine.sizes.limits, _stats(loop)))
        self._link = link
        logger.info("A server has connected")
        try:
            while True:
                node.post_received(link.receive())
        except LinkLostError as error:
            logger.info("The server has gone (%s); its sequences and leases are dropped", error)
        finally:
            self._link = None
            self._cleared.clear()
            loop.post(m.CancelAll())
            self._cleared.wait()  # Request ids begin again with the next server, which must hear nothing of these.


def _stats(loop: EngineLoop) -> Stats:
    return loop.stats()._replace(compilations=compilations())


def _on_sigterm() -> threading.Event:
    stop = threading.Event()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
    return stop
