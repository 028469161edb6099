"""What a sampler is: a frozen dataclass whose fields are its parameters and whose one method picks a token."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jetstream_pt.sampling.candidates import Candidates


@dataclass(frozen=True, eq=False)
class Step:
    """What a sampler knows about its sequence at one position."""

    uniform: Array  # float32 in [0, 1): all the noise that one `draw` needs.
    length: Array  # Tokens so far, prompt included.
    prompt_length: Array
    state: Any  # What `sample` returned last time, or `initial_state()` at first; None for a sampler without one.
    _key_data: Array
    _history: Array
    _slot: Array

    @property
    def key(self) -> Array:
        """A `jax.random` key for further noise. Like `uniform`, it depends on the seed and the position alone."""
        return jax.random.wrap_key_data(self._key_data, impl="threefry2x32")

    @property
    def generated(self) -> Array:
        """How many tokens the answer has so far."""
        return self.length - self.prompt_length

    @property
    def tokens(self) -> Array:
        """int32[longest context]: the prompt, the answer so far, then -1. `recent` is cheaper."""
        row = self._history[self._slot]
        return jnp.where(jnp.arange(len(row)) < self.length, row, -1)

    def recent(self, n: int) -> Array:
        """int32[n]: the last n tokens, newest last, after -1s if there are fewer. `n` is a constant."""
        positions = self.length - n + jnp.arange(n)
        return jnp.where(positions >= 0, self._history[self._slot, jnp.maximum(positions, 0)], -1)


class Sampler(Protocol):
    """The shape of a sampler; there is nothing to inherit.

    Fields are annotated `float`, `int` or `bool`. Inside `sample` they hold JAX scalars, because one compiled program
    serves every request: branch on them with `jnp.where`, not `if`.

    To remember something between tokens, add a method `initial_state(self)` that returns a pytree of fixed-shape
    arrays, read `step.state`, and return `(token, new_state)`.
    """

    def sample(self, candidates: Candidates, step: Step) -> Any:
        """The next token id of one sequence. Penalties, biases and grammar masks are already in `candidates`."""


def parameter(
    default: Any = dataclasses.MISSING, doc: str = "", *, low: float | None = None, high: float | None = None
) -> Any:
    """A sampler's field, with a description and inclusive bounds. Without a default, a request must give it."""
    return dataclasses.field(default=default, metadata={"doc": doc, "low": low, "high": high})
