"""Chooses an engine for each job, by load and by where its prefix is likely to be cached."""

from collections import OrderedDict
from typing import Generic, TypeVar

from jetstream_pt.request import Request

_KEY_TOKENS = 128  # Prompts that agree this far count as one prefix.
_REMEMBERED = 1 << 14

_Engine = TypeVar("_Engine")


class Router(Generic[_Engine]):
    """It remembers where prefixes went, as asking the engines would mean waiting for a step."""

    def __init__(self) -> None:
        self.loads: dict[_Engine, int] = {}  # Open sequences.
        self._slack: dict[_Engine, int] = {}  # How much busier an engine may be and still be chosen for its cache.
        self._homes: OrderedDict[int, _Engine] = OrderedDict()

    def add(self, engine: _Engine, slots: int) -> None:
        self._slack[engine] = max(1, slots // 4)
        self.loads[engine] = 0

    def remove(self, engine: _Engine) -> None:
        self.loads.pop(engine, None)

    def choose(self, request: Request, sequences: int) -> _Engine:
        engine = min(self.loads, key=self.loads.__getitem__)
        if len(self.loads) > 1 and request.cache_salt is not None and len(request.prompt) >= _KEY_TOKENS:
            key = hash((request.cache_salt, request.prompt[:_KEY_TOKENS]))
            home = self._homes.pop(key, engine)
            if home in self.loads and self.loads[home] <= self.loads[engine] + self._slack[home]:
                engine = home
            self._homes[key] = engine
            if len(self._homes) > _REMEMBERED:
                self._homes.popitem(last=False)
        self.loads[engine] += sequences
        return engine

    def release(self, engine: _Engine | None) -> None:
        if engine in self.loads:
            self.loads[engine] -= 1
