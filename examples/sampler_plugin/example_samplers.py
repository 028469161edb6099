"""Three samplers: a plain one, one that reads the tokens so far, and one that keeps a state."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jetstream_pt import Candidates, Step, parameter, register_sampler

WINDOW = 256  # Shapes are fixed when the engine compiles, so this is a constant and not a parameter.


@register_sampler("top_a")
@dataclass(frozen=True)
class TopA:
    """Drops tokens below a times the square of the best probability: strict when the model is sure, loose when not."""

    a: float = parameter(0.2, "How much to drop.", low=0, high=1)
    temperature: float = parameter(1.0, low=0)

    def sample(self, candidates: Candidates, step: Step) -> Array:
        candidates = candidates.temperature(self.temperature)
        best = jnp.exp(candidates.log_prob(candidates.best))
        return candidates.min_p(self.a * best).draw(step.uniform)


@register_sampler("fresh_pairs")
@dataclass(frozen=True)
class FreshPairs:
    """Discourages a token that would repeat a pair of tokens from the recent past."""

    penalty: float = parameter(4.0, "Subtracted from such a token's logit.", low=0, high=100)
    temperature: float = parameter(1.0, low=0)

    def sample(self, candidates: Candidates, step: Step) -> Array:
        recent = step.recent(WINDOW)
        logits = candidates.logits
        followers = jnp.where(recent[:-1] == recent[-1], recent[1:], len(logits))  # Out of range is dropped below.
        repeats = jnp.zeros(len(logits), bool).at[followers].set(True, mode="drop")
        candidates = candidates.with_logits(logits - self.penalty * repeats)
        return candidates.temperature(self.temperature).draw(step.uniform)


@register_sampler("budget")
@dataclass(frozen=True)
class Budget:
    """Samples freely until the answer has strayed a given distance from the likeliest tokens, then turns greedy."""

    nats: float = parameter(10.0, "Total log-probability that may be given up.", low=0)

    def initial_state(self) -> float:
        return self.nats

    def sample(self, candidates: Candidates, step: Step) -> tuple[Array, Array]:
        left = step.state
        token = candidates.within(left).draw(step.uniform)
        logits = candidates.logits
        return token, left - (logits[candidates.best] - logits[token])
