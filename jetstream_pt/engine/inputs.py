"""Each program's changing inputs as one int32 vector, since a transfer costs far more than its bytes.

Every layout has its writer, for the host, beside its reader, for the traced program.
"""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np

from jetstream_pt.engine.sizes import Sizes
from jetstream_pt.kernels import Spans
from jetstream_pt.scheduling.sequence import Step

_Vector = TypeVar("_Vector", np.ndarray, jax.Array)


def _cut(vector: _Vector, lengths: Sequence[int]) -> list[_Vector]:
    return [vector[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _span_lengths(sizes: Sizes, bucket: int) -> tuple[int, ...]:
    """The slot of each token, then the fields of `Spans`."""
    slots = sizes.slots
    return (bucket, bucket, bucket, bucket, slots + 1, slots, slots * sizes.pages_per_sequence, 1, 1)


def spans_length(sizes: Sizes, bucket: int) -> int:
    return sum(_span_lengths(sizes, bucket))


def write_spans(sizes: Sizes, bucket: int, step: Step, page_table: np.ndarray) -> np.ndarray:
    vector = np.zeros(spans_length(sizes, bucket), np.int32)
    token_slots, positions, span_of, destinations, offsets, lengths, table, num_spans, num_tokens = _cut(
        vector, _span_lengths(sizes, bucket)
    )
    slots, starts, counts = np.array((step.slots, step.starts, step.counts), np.int32)
    count, size = len(slots), step.size
    num_spans[0], num_tokens[0] = count, size
    offsets[1 : count + 1] = counts.cumsum()
    offsets[count + 1 :] = size
    lengths[:count] = starts + counts
    table.reshape(sizes.slots, -1)[:count] = page_table[slots]

    span_of[:size] = np.arange(count).repeat(counts)
    token_slots[:size] = slots.repeat(counts)
    positions[:size] = np.arange(size) + (starts - offsets[:count]).repeat(counts)
    page, within = np.divmod(positions[:size], sizes.page_size)
    destinations[:size] = page_table[token_slots[:size], page] * sizes.page_size + within
    return vector


def read_spans(sizes: Sizes, bucket: int, vector: jax.Array) -> tuple[jax.Array, Spans]:
    token_slots, positions, span_of, destinations, starts, lengths, table, num_spans, num_tokens = _cut(
        vector, _span_lengths(sizes, bucket)
    )
    return token_slots, Spans(
        positions=positions,
        span_of=span_of,
        destinations=destinations,
        starts=starts,
        lengths=lengths,
        page_table=table.reshape(sizes.slots, -1),
        num_spans=num_spans,
        num_tokens=num_tokens,
    )


def write_rows(bucket: int, *columns: Sequence[int] | np.ndarray) -> np.ndarray:
    """The number of live rows, then each column padded to the bucket."""
    live = len(columns[0])
    vector = np.zeros(1 + bucket * len(columns), np.int32)
    vector[0] = live
    vector[1:].reshape(-1, bucket)[:, :live] = columns
    return vector


def read_rows(bucket: int, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    return vector[0], vector[1:].reshape(-1, bucket)


def write_slot(sizes: Sizes, slot: int, record: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
    vector = np.zeros(1 + sizes.max_length + len(record), np.int32)
    vector[0] = slot
    vector[1 : 1 + len(tokens)] = tokens
    vector[1 + sizes.max_length :] = record
    return vector


def read_slot(sizes: Sizes, vector: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The slot, its tokens and its sampler record."""
    return vector[0], vector[1 : 1 + sizes.max_length], vector[1 + sizes.max_length :]
