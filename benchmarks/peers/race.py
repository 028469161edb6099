"""Short, interleaved rounds between engines that each live in a process of their own.

A shared machine's speed drifts by tens of percent within minutes, so one long run apiece compares moments, not engines.
"""

import logging
import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self

logger = logging.getLogger("jetstream_pt.benchmarks")

Reading = Mapping[str, Any]  # Has at least "tokens_per_second".
_resident: Any = None  # In a worker, its engine.


class Worker:
    """An object in another process, asleep between calls."""

    def __init__(self, make: Callable[..., Any], *arguments: Any, environment: Mapping[str, str] | None = None) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_settle, make, arguments, environment or {}).result()

    def call(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call, method, arguments).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()


def _settle(make: Callable[..., Any], arguments: tuple, environment: Mapping[str, str]) -> None:
    global _resident
    os.environ.update(environment)
    _resident = make(*arguments)


def _call(method: str, arguments: tuple) -> Any:
    return getattr(_resident, method)(*arguments)


class Entrant(NamedTuple):
    name: str
    group: str  # Those with weights of about one size are compared.
    ours: bool
    variants: Mapping[str, Callable[[int], Reading]]  # By setting; each takes the round's number.


def race(entrants: list[Entrant], rounds: int) -> list[dict[str, Any]]:
    """Each entrant's readings.

    The first round tries every setting, and the fastest stays. A peer that has under half the speed of another in its
    group cannot be the one to beat, and is not read again.
    """
    results = []
    for entrant in entrants:
        tried = {variant: measure(0) for variant, measure in entrant.variants.items()}
        best = max(tried, key=lambda variant: tried[variant]["tokens_per_second"])
        results.append(
            {
                "name": entrant.name,
                "group": entrant.group,
                "ours": entrant.ours,
                "variant": best,
                "tried": {variant: reading["tokens_per_second"] for variant, reading in tried.items()},
                "readings": [tried[best]],
            }
        )

    def matters(result: dict[str, Any]) -> bool:
        peers = (
            max(each["tried"].values()) for each in results if each["group"] == result["group"] and not each["ours"]
        )
        return result["ours"] or 2 * max(result["tried"].values()) >= max(peers)

    order = [(entrant, result) for entrant, result in zip(entrants, results, strict=True) if matters(result)]
    for number in range(1, rounds):
        order.reverse()  # So that a steady drift favours nobody.
        for entrant, result in order:
            result["readings"].append(entrant.variants[result["variant"]](number))
    for result in results:
        logger.info("  %-24s %s", result["name"], " ".join(f"{r['tokens_per_second']:.1f}" for r in result["readings"]))
    return results
