"""The device side of an engine: it owns the weights and the state, and launches programs without waiting for them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jetstream_pt.engine import inputs
from jetstream_pt.engine.compiling import Compiled
from jetstream_pt.engine.sizes import Sizes
from jetstream_pt.models import Model
from jetstream_pt.request import TokenLogprob
from jetstream_pt.scheduling.buckets import bucket_for
from jetstream_pt.scheduling.sequence import Step


class Outcomes(NamedTuple):
    """Sampled or scored rows, on their way to the host. Reading them waits for the device."""

    rows: jax.Array
    live: int
    records: jax.Array | None = None

    def tokens(self) -> list[int]:
        return np.asarray(self.rows)[: self.live, 0].tolist()

    def logprob(self, row: int, top: int) -> TokenLogprob:
        ids, bits = np.asarray(self.rows)[row].reshape(2, -1)[:, : top + 1]
        pairs = zip(ids.tolist(), bits.view(np.float32).tolist(), strict=True)
        return TokenLogprob(*next(pairs), tuple(pairs))

    def record(self, row: int) -> np.ndarray:
        return np.asarray(self.records)[row].copy()


class Runner:
    def __init__(self, model: Model, sizes: Sizes, programs: dict[tuple[str, int], Compiled]) -> None:
        self.sizes = sizes
        self.weights = jax.tree.leaves(model)
        self._programs = {key: compiled.run for key, compiled in programs.items()}
        (self._pool, self._hidden, self._history, self._records), no_masks = self._programs["allocate", 0]()
        self._no_masks = dict(zip(sizes.row_buckets, no_masks, strict=True))

    def load(self, slot: int, record: np.ndarray, tokens: Sequence[int]) -> None:
        vector = inputs.write_slot(self.sizes, slot, record, tokens)
        self._history, self._records = self._programs["load", 0](self._history, self._records, vector)

    def forward(self, step: Step, page_table: np.ndarray) -> jax.Array:
        """Runs the layers. The result is only good for waiting on."""
        bucket = bucket_for(self.sizes.token_buckets, step.size)
        vector = inputs.write_spans(self.sizes, bucket, step, page_table)
        program = self._programs["step", bucket]
        self._pool, self._hidden, done = program(self.weights, self._pool, self._hidden, self._history, vector)
        return done

    def logits(self, indices: Sequence[int] | np.ndarray, rows: int | None = None) -> jax.Array:
        """For these tokens of the step last run forward."""
        rows = rows or bucket_for(self.sizes.row_buckets, len(indices))
        return self._programs["head", rows](self.weights, self._hidden, inputs.write_rows(rows, indices))

    def blank_masks(self, logits: jax.Array) -> np.ndarray:
        return np.zeros(self._no_masks[len(logits)].shape, np.uint32)

    def sample(
        self, logits: jax.Array, slots: Sequence[int], lengths: np.ndarray, masks: np.ndarray | None
    ) -> Outcomes:
        rows = len(logits)
        vector = inputs.write_rows(rows, slots, lengths)
        self._history, self._records, outcomes, records = self._programs["sample", rows](
            self._history, self._records, logits, self._no_masks[rows] if masks is None else masks, vector
        )
        outcomes.copy_to_host_async()
        return Outcomes(outcomes, len(slots), records)

    def score(self, first: int, targets: Sequence[int]) -> list[Outcomes]:
        """How likely `targets` were, after consecutive tokens of the step last run forward."""
        rows = self.sizes.row_buckets[-1]
        scored = []
        for start in range(0, len(targets), rows):
            part = targets[start : start + rows]
            logits = self.logits(range(first + start, first + start + len(part)), rows)
            outcomes = self._programs["score", rows](logits, inputs.write_rows(rows, part))
            # Launching ahead would hold every part's logits at once.
            scored.append(Outcomes(outcomes.block_until_ready(), len(part)))
        return scored
