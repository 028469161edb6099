"""What the engine asks of a model."""

from typing import Protocol

import jax

from jetstream_pt.kernels import Pool, Spans
from jetstream_pt.models.config import ModelConfig


class Model(Protocol):
    """A pytree whose leaves are the weights."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """Layers, KV heads after padding for the mesh, and head size."""

    @property
    def kv_head_sources(self) -> tuple[int, ...]:
        """The model's KV head that each head of the pool holds; -1 is padding."""

    def trunk(self, tokens: jax.Array, spans: Spans, pool: Pool) -> tuple[jax.Array, Pool]:
        """Runs int32[T] through every layer and the final norm, giving [T, width] and the updated pool."""

    def head(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        """float32[R, V'] for the first `live` rows. Columns past the vocabulary are padding."""
