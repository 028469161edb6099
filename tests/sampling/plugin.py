"""Samplers that tests load as a plugin file."""

from dataclasses import dataclass

import jax.numpy as jnp

from jetstream_pt import parameter, register_sampler


@register_sampler("fixed")
@dataclass(frozen=True)
class Fixed:
    """Gives `token` from step `start` on, whether or not it is valid."""

    token: int
    start: int = 0

    def sample(self, candidates, step):
        return jnp.where(step.generated >= self.start, self.token, candidates.best)


@register_sampler("echo")
@dataclass(frozen=True)
class Echo:
    """Counts its calls in a state of mixed types, and gives the token `back` places back plus that count."""

    back: int = parameter(1, low=1, high=4)
    whole: bool = False

    def __post_init__(self):
        if self.whole and self.back > 1:
            raise ValueError("whole excludes back")

    def initial_state(self):
        return {"calls": jnp.uint32(2**32 - 1), "odd": (False, jnp.zeros((2, 2), jnp.bfloat16))}

    def sample(self, candidates, step):
        calls, (odd, halves) = step.state["calls"] + 1, step.state["odd"]
        token = jnp.where(self.whole, (step.tokens >= 0).sum(), step.recent(4)[4 - self.back])
        offset = calls.astype(jnp.int32) + 10 * odd + 100 * halves.sum().astype(jnp.int32)
        return token + offset, {"calls": calls, "odd": (~odd, halves + 0.25)}
