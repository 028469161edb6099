"""Reductions over one row of the vocabulary: their signatures, in plain `jax.numpy`.

Nothing here sorts the row or draws noise as long as it. This form runs on accelerators, under `vmap`. Its searches
are loops that take no step for a filter that is switched off, so a batch pays only for the filters it uses.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BITS_PER_PASS = 2  # Three thresholds share each read of the row, which halves the reads of a bisection.
_DRAW_BLOCK = 256  # Running sums stay a few hundred long: one over the blocks, one inside a block.
_SIGN = np.uint32(1 << 31)


class Softmax(NamedTuple):
    """A distribution that is never written out: token i weighs exp((scores[i] - peak) * scale), or 0 below `floor`."""

    scores: Array  # float32[V]
    peak: Array  # The largest score.
    scale: Array  # One over the temperature.
    floor: Array


class VocabKernels:
    """The primitives that samplers are built from. Scores are float32[V], and -inf marks a forbidden token."""

    def argmax(self, scores: Array) -> tuple[Array, Array]:
        """The lowest id with the largest score, and that score; the score is NaN if any is."""
        broken = jnp.any(jnp.isnan(scores))  # XLA's vectorized maximum can lose a NaN.
        return lax.argmax(scores, 0, jnp.int32), jnp.where(broken, jnp.nan, jnp.max(scores))

    def kth_largest(self, scores: Array, k: Array) -> tuple[Array, Array]:
        """The score and id in place k (from 1), lower ids first among equals; (-inf, V - 1) unless 0 < k < V."""
        size = len(scores)
        wanted = (k > 0) & (k < size)
        score = _threshold(scores, jnp.ones(size, jnp.int32), k, wanted)
        tied = (scores == score).astype(jnp.int32)
        token = _first_past(tied, k - jnp.sum(scores > score) - 1)
        return score, jnp.where(wanted, token, size - 1)

    def top_n(self, scores: Array, count: Array, width: int) -> Array:
        """int32[width]: the ids of the `count` largest scores in order, lower ids first among equals, then -1."""
        ids = jnp.arange(len(scores), dtype=jnp.int32)

        def find_next(place: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, last_score, last_id = found
            left = (scores < last_score) | ((scores == last_score) & (ids > last_id))
            score = jnp.max(jnp.where(left, scores, -jnp.inf))
            token = jnp.min(jnp.where(left & (scores == score), ids, len(scores) - 1))
            return jnp.where(jnp.arange(width) == place, token, top), score, token

        start = jnp.full(width, -1, jnp.int32), jnp.float32(jnp.inf), jnp.int32(-1)
        return lax.fori_loop(0, jnp.minimum(count, min(width, len(scores))), find_next, start)[0]

    def mass_threshold(self, softmax: Softmax, mass: Array, keys: Array) -> Array:
        """The largest t such that tokens with keys >= t hold `mass` of the probability, and some; -inf if mass >= 1."""
        weights = jnp.exp(_exponents(softmax))
        return _threshold(keys, weights, mass * jnp.sum(weights), mass < 1)

    def restrict(self, softmax: Softmax, keys: Array, threshold: Array) -> Array:
        """The scores, with -inf for those below the floor and those whose key is below `threshold`."""
        return jnp.where((softmax.scores >= softmax.floor) & (keys >= threshold), softmax.scores, -jnp.inf)

    def log_sum_exp(self, softmax: Softmax) -> tuple[Array, Array]:
        """The logarithm of the total weight, and the entropy in nats."""
        exponents = _exponents(softmax)
        weights = jnp.exp(exponents)
        total = jnp.sum(weights)
        return jnp.log(total), jnp.log(total) - jnp.sum(jnp.where(weights > 0, weights * exponents, 0)) / total

    def deviation(self, softmax: Softmax) -> Array:
        """The population standard deviation of the unscaled scores that are neither forbidden nor below the floor."""
        kept = (softmax.scores >= softmax.floor) & (softmax.scores > -jnp.inf)
        return jnp.std(softmax.scores, where=kept)

    def draw(self, softmax: Softmax, uniform: Array) -> Array:
        """The inverse CDF, in id order, at a number in [0, 1); -1 if no token has any weight."""
        weights = jnp.exp(_exponents(softmax))
        total = jnp.sum(weights)
        return jnp.where(total > 0, _first_past(weights, uniform * total), -1)


def _exponents(softmax: Softmax) -> Array:
    scores, peak, scale, floor = softmax
    return jnp.where(scores >= floor, (scores - peak) * scale, -jnp.inf)


@jax.jit
def _threshold(keys: Array, weights: Array, goal: Array, wanted: Array) -> Array:
    """The largest t for which the weights with keys >= t reach `goal` and are not all zero, found bit by bit."""
    bits = lax.bitcast_convert_type(jnp.where(keys == 0, 0, keys), jnp.uint32)  # -0 equals 0.
    ranks = jnp.where(bits >= _SIGN, ~bits, bits | _SIGN)  # Unsigned integers in the order of the floats.

    def refine(search: tuple[Array, Array]) -> tuple[Array, Array]:
        prefix, unknown = search
        shift = unknown - _BITS_PER_PASS
        best = prefix
        for digit in range(1, 1 << _BITS_PER_PASS):
            trial = prefix | (np.uint32(digit) << shift)
            held = jnp.sum(jnp.where(ranks >= trial, weights, 0))
            best = jnp.where((held >= goal) & (held > 0), trial, best)
        return best, shift

    start = jnp.uint32(0), jnp.where(wanted, np.uint32(32), np.uint32(0))
    rank, _ = lax.while_loop(lambda search: search[1] > 0, refine, start)
    threshold = lax.bitcast_convert_type(jnp.where(rank >= _SIGN, rank ^ _SIGN, ~rank), jnp.float32)
    return jnp.where(rank == 0, -jnp.inf, threshold)


@jax.jit
def _first_past(weights: Array, goal: Array) -> Array:
    """The first index at which the running sum exceeds `goal`. Whatever the rounding, its weight is not zero."""

    def locate(parts: Array, goal: Array) -> tuple[Array, Array]:
        places = jnp.arange(len(parts), dtype=jnp.int32)
        last = jnp.max(jnp.where(parts > 0, places, 0))
        running = jnp.sum(jnp.where(places[:, None] <= places, parts[:, None], 0), axis=0)  # One fusion; cumsum is ten.
        place = jnp.min(jnp.where((running > goal) & (parts > 0), places, last))
        return place, goal - jnp.sum(jnp.where(places < place, parts, 0))

    blocks = jnp.pad(weights, (0, -len(weights) % _DRAW_BLOCK)).reshape(-1, _DRAW_BLOCK)
    block, rest = locate(blocks.sum(axis=1), goal)
    return block * _DRAW_BLOCK + locate(blocks[block], rest)[0]
