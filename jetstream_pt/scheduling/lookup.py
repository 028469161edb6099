"""Prompt lookup: guesses that a sequence goes on as it did the last time that it said the same thing."""

from collections import defaultdict

_CANDIDATES = 8  # Earlier occurrences of the last two tokens that are compared, latest first.
_LONGEST_MATCH = 64  # A longer match says no more about the next token.

# After m matching tokens the next is taken to match with chance m / (m + _DOUBT). So drafts lengthen while a text is
# being copied and stop by themselves after a miss, with no history to keep.
_DOUBT = 3


class Lookup:
    """An index of one sequence, extended as the sequence grows."""

    def __init__(self) -> None:
        self._followers: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._indexed = 2

    def draft(self, tokens: list[int], most: int, least_chance: float) -> list[int]:
        """Up to `most` tokens, while the chance that all so far are right is above `least_chance`."""
        for position in range(self._indexed, len(tokens)):
            self._followers[tokens[position - 2], tokens[position - 1]].append(position)
        self._indexed = max(self._indexed, len(tokens))
        candidates = self._followers.get((tokens[-2], tokens[-1])) if len(tokens) > 2 else None
        if not candidates:
            return []
        matched, source = max((_matched(tokens, position), position) for position in candidates[-_CANDIDATES:])
        count, chance = 0, matched / (matched + _DOUBT)
        while count < most and chance > least_chance:
            count += 1
            chance *= (matched + count) / (matched + count + _DOUBT)
        return tokens[source : source + count]


def _matched(tokens: list[int], position: int) -> int:
    """How many tokens before `position` equal the sequence's last ones."""
    count, limit = 2, min(position, _LONGEST_MATCH)
    while count < limit and tokens[position - count - 1] == tokens[-count - 1]:
        count += 1
    return count
