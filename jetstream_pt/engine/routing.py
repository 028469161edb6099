"""Chooses a replica for each job, by load and by where its prefix is likely to be cached."""

from collections import OrderedDict

from jetstream_pt.request import Request

_KEY_TOKENS = 128  # Prompts that agree this far count as one prefix.
_REMEMBERED = 1 << 14


class Router:
    """Not thread-safe. It remembers where prefixes went, as asking the engines would mean waiting for a step."""

    def __init__(self, replicas: int, slots: int) -> None:
        self.loads = [0] * replicas  # Open sequences.
        self._slack = max(1, slots // 4)  # How much busier a replica may be and still be chosen for its cache.
        self._homes: OrderedDict[int, int] = OrderedDict()

    def choose(self, request: Request) -> int:
        replica = self.loads.index(min(self.loads))
        if len(self.loads) == 1 or request.cache_salt is None or len(request.prompt) < _KEY_TOKENS:
            return replica
        key = hash((request.cache_salt, request.prompt[:_KEY_TOKENS]))
        home = self._homes.pop(key, replica)
        if self.loads[home] <= self.loads[replica] + self._slack:
            replica = home
        self._homes[key] = replica
        if len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        return replica
