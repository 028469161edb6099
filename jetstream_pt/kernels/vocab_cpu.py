"""The vocabulary primitives as calls into cpu/vocab.cc."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jetstream_pt.kernels.backend import Target
from jetstream_pt.kernels.cpu.backend import CpuBackend
from jetstream_pt.kernels.cpu.library import Library
from jetstream_pt.kernels.vocab import Softmax, VocabKernels

_ID = jax.ShapeDtypeStruct((), jnp.int32)
_FLOAT = jax.ShapeDtypeStruct((), jnp.float32)


def vocab_kernels(target: Target) -> VocabKernels:
    """The fastest form that `target` can run."""
    return CpuVocabKernels(target.backend.library) if isinstance(target.backend, CpuBackend) else VocabKernels()


class CpuVocabKernels(VocabKernels):
    def __init__(self, library: Library) -> None:
        self._library = library

    def argmax(self, scores: Array) -> tuple[Array, Array]:
        token, score = self._call("argmax", [_ID, _FLOAT], scores)
        return token, score

    def kth_largest(self, scores: Array, k: Array) -> tuple[Array, Array]:
        score, token = self._call("kth_largest", [_FLOAT, _ID], scores, k)
        return score, token

    def top_n(self, scores: Array, count: Array, width: int) -> Array:
        return self._call("top_n", [jax.ShapeDtypeStruct((width,), jnp.int32)], scores, count)[0]

    def mass_threshold(self, softmax: Softmax, mass: Array, keys: Array) -> Array:
        return self._call("mass_threshold", [_FLOAT], *softmax, mass, keys)[0]

    def restrict(self, softmax: Softmax, keys: Array, threshold: Array) -> Array:
        return self._call("restrict", [jax.ShapeDtypeStruct(keys.shape, jnp.float32)], *softmax, keys, threshold)[0]

    def log_sum_exp(self, softmax: Softmax) -> tuple[Array, Array]:
        log_total, entropy = self._call("log_sum_exp", [_FLOAT, _FLOAT], *softmax)
        return log_total, entropy

    def deviation(self, softmax: Softmax) -> Array:
        return self._call("deviation", [_FLOAT], *softmax)[0]

    def draw(self, softmax: Softmax, uniform: Array) -> Array:
        return self._call("draw", [_ID], *softmax, uniform)[0]

    def _call(self, kernel: str, results: list[jax.ShapeDtypeStruct], *inputs: Array) -> Sequence[Array]:
        return self._library.call(f"vocab_{kernel}", results, inputs)
