"""Reference-counted pages of the KV pool, and the prefix cache over the full ones."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SCRATCH_PAGE = 0  # Padding tokens are written here, so no sequence may own it.

# Stands for everything before a page: the salt at the start of a sequence, then the serial number of the page before.
Chain = str | int


class _Entry(NamedTuple):
    page: int
    chain: int


class PagePool:
    """Hands out pages 1 to `capacity`. A page is free, held by sequences, or idle in the cache.

    A cached page is keyed by its chain and its very tokens, so a hit cannot be a hash collision. Serial numbers are
    never reused: once a page is evicted, the pages after it can no longer be reached and age out.
    """

    def __init__(self, capacity: int, page_size: int) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self._holders = [0] * (capacity + 1)
        self._free = list(range(capacity, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._entries: dict[tuple[Chain, tuple[int, ...]], _Entry] = {}
        self._keys: dict[int, tuple[Chain, tuple[int, ...]]] = {}
        self._serial = 0

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.capacity - self.available

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def allocate(self) -> int:
        """Takes a free page, or evicts the least recently used idle one."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._entries[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives its continuations.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

    def match(self, salt: str, tokens: Sequence[int], limit: int) -> tuple[list[int], Chain]:
        """The cached pages that `tokens[:limit]` begins with, and the chain after them."""
        pages: list[int] = []
        chain: Chain = salt
        for end in range(self.page_size, limit + 1, self.page_size):
            entry = self._entries.get((chain, tuple(tokens[end - self.page_size : end])))
            if entry is None:
                break
            pages.append(entry.page)
            chain = entry.chain
        return pages, chain

    def publish(self, chain: Chain, tokens: Sequence[int], page: int) -> Chain:
        """Offers a full page to the cache, which keeps a copy that others hold. Returns the chain after it."""
        key = (chain, tuple(tokens))
        entry = self._entries.get(key)
        if entry is None:
            self._serial += 1
        elif entry.page in self._idle:  # Its eviction would cut off the pages that follow this one.
            del self._idle[entry.page], self._keys[entry.page]
            self._free.append(entry.page)
        else:
            return entry.chain
        self._entries[key] = _Entry(page, entry.chain if entry else self._serial)
        self._keys[page] = key
        return self._entries[key].chain

    def forget(self) -> None:
        """Empties the cache; pages that are held stay with their holders."""
        self._free.extend(self._idle)
        self._idle.clear()
        self._entries.clear()
        self._keys.clear()
