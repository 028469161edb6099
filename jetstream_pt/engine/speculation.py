"""Drafts: guesses at a sequence's next tokens, which ride in its span of the next step.

The model's own token is still drawn at every position, with that position's noise, and a draft counts only where it
equals that token. So drafts change the speed and never the output.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from jetstream_pt.engine.memory import bytes_per_device
from jetstream_pt.engine.runner import Network, Runner
from jetstream_pt.models import Model
from jetstream_pt.scheduling.lookup import Lookup
from jetstream_pt.scheduling.sequence import Sequence, Step

_LAUNCH_COST = 0.15


class Drafter(ABC):
    """Decides by counts alone, never by a clock, so that every host decides alike."""

    def __init__(self, runner: Runner, most: int) -> None:
        self._runner = runner
        self._most = most
        self._rows = min(runner.sizes.row_buckets[-1], runner.sizes.token_buckets[-1])

    def wishes(self, sequences: list[Sequence], streams: int) -> dict[Sequence, int]:
        """How many tokens are worth drafting for each of these, among `streams` that are decoding."""
        if not 0 < 2 * streams <= min(self._rows, self._runner.sizes.free_tokens):
            return {}  # A batch this full has little idle arithmetic to spend on guesses.
        most = min(self._most, self._rows // streams - 1)
        # What one more token in the step costs, in units of what a decoded token costs now.
        cost = streams / (self._runner.sizes.free_tokens + streams - 1)
        counts = {sequence: self._count(sequence, most, cost) for sequence in sequences}
        return {sequence: count for sequence, count in counts.items() if count}

    def propose(self, sequences: list[Sequence], streams: int, page_table: np.ndarray) -> dict[Sequence, int]:
        """The wishes that `write` can meet. Every token of the sequences must have reached the host."""
        return self.wishes(sequences, streams)

    @abstractmethod
    def _count(self, sequence: Sequence, most: int, cost: float) -> int:
        """A draft token is worth trying if its chance of being accepted is above `cost`."""

    @abstractmethod
    def write(self, step: Step, page_table: np.ndarray) -> None:
        """Puts the step's drafts into their slots, after the last real token."""

    @abstractmethod
    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Learns how a draft fared."""


class LookupDrafter(Drafter):
    def __init__(self, runner: Runner, most: int) -> None:
        super().__init__(runner, most)
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._drafts: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()

    def _count(self, sequence: Sequence, most: int, cost: float) -> int:
        self._drafts[sequence] = self._lookups.setdefault(sequence, Lookup()).draft(sequence.tokens, most, cost)
        return len(self._drafts[sequence])

    def write(self, step: Step, page_table: np.ndarray) -> None:
        cells = [
            (sequence.slot, position, token)
            for sequence, count in step.drafts.items()
            for position, token in enumerate(self._drafts[sequence][:count], len(sequence.tokens))
        ]
        self._runner.write(*zip(*cells, strict=True))

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """A miss shortens the match, which is all that the next draft goes by."""


def relative_cost(draft: Model, served: Model) -> float:
    """A decode step takes about as long as reading the weights, and its launches weigh more in a small one."""
    return _LAUNCH_COST + bytes_per_device(draft) / bytes_per_device(served)


@dataclass
class _Record:
    """Recent drafts of one sequence. It starts as if three of four tokens had been accepted."""

    hits: float = 3.0
    tries: float = 4.0


class ModelDrafter(Drafter):
    """A small model draws with the same sampler and noise as the large one, so the two often agree.

    It has a pool of its own under the same page numbers, which it fills only for sequences that it drafts for.
    """

    _TAKEN_ALONG = 2  # Tokens that a sequence may be behind when its first round of drafts begins.
    _MEMORY = 0.9  # The weight left to a sequence's record after each draft.
    _PARDON = 0.02  # Hits credited for each step without one, so that a sequence is tried again now and then.

    def __init__(self, runner: Runner, most: int, network: Network, relative_cost: float) -> None:
        super().__init__(runner, most)
        self._network = network
        self._relative_cost = relative_cost
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def propose(self, sequences: list[Sequence], streams: int, page_table: np.ndarray) -> dict[Sequence, int]:
        """A sequence gets no drafts until the small model has caught up with it, by at most one budget a step."""
        counts, budget = self.wishes(sequences, streams), self._runner.sizes.token_buckets[-1]
        for sequence in list(counts):
            behind = len(sequence.tokens) - sequence.drafted
            if behind > self._TAKEN_ALONG and budget:
                budget -= self._forward({sequence: min(behind - 1, budget)}, page_table).size
            if len(sequence.tokens) - sequence.drafted > self._TAKEN_ALONG:
                del counts[sequence]
        return counts

    def _count(self, sequence: Sequence, most: int, cost: float) -> int:
        record = self._records.setdefault(sequence, _Record())
        count = 0
        while count < most and (record.hits / record.tries) ** (count + 1) > cost + self._relative_cost:
            count += 1
        if not count:
            record.hits += self._PARDON
            record.tries += self._PARDON
        return count

    def write(self, step: Step, page_table: np.ndarray) -> None:
        for round_ in range(max(step.drafts.values())):
            sequences = [sequence for sequence, count in step.drafts.items() if count > round_]
            spans = self._forward({s: len(s.tokens) + round_ - s.drafted for s in sequences}, page_table)
            logits = self._network.logits(np.cumsum(spans.counts) - 1)
            self._runner.sample(logits, spans.slots, np.add(spans.starts, spans.counts), None)

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        record = self._records[sequence]
        record.hits = self._MEMORY * record.hits + accepted
        record.tries = self._MEMORY * record.tries + min(accepted + 1, drafted)

    def _forward(self, counts: dict[Sequence, int], page_table: np.ndarray) -> Step:
        step = Step()
        for sequence, count in counts.items():
            step.add(sequence.slot, sequence.drafted, count)
            sequence.drafted += count
        self._runner.forward(step, page_table, self._network)
        return step
