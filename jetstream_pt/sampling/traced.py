"""A sampler as the device sees it: a function from the words of a record to a token and new words."""

import contextlib
import dataclasses
import inspect
import math
import traceback
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels.vocab import VocabKernels
from jetstream_pt.sampling import record as rec
from jetstream_pt.sampling.candidates import Candidates
from jetstream_pt.sampling.protocol import Step
from jetstream_pt.sampling.spec import SamplerSpec, first_line, origin

MAX_STATE_VALUES = 4096  # Every slot has room for the largest state of any sampler.

_DTYPES = {float: jnp.float32, int: jnp.int32, bool: jnp.bool_}


class TracedSampler:
    """Runs one sampler class. Whatever goes wrong while tracing it becomes a ConfigError that points at its source."""

    def __init__(self, spec: SamplerSpec) -> None:
        self.spec = spec
        self._example = rec.encode_fields(spec, {name: field.example for name, field in spec.fields.items()})
        with self._blame():
            state = jax.eval_shape(lambda words: self._initial_state(self._instance(words)), self._example)
            self._leaves, self._structure = jax.tree.flatten(state)
            for leaf in self._leaves:
                if not isinstance(leaf.dtype, np.dtype) or leaf.dtype.itemsize > 4 or leaf.dtype.kind == "c":
                    raise TypeError(f"a state holds booleans, integers and floats of up to 32 bits, not {leaf.dtype}")
            size = sum(math.prod(leaf.shape) for leaf in self._leaves)
            if size > MAX_STATE_VALUES:
                raise ValueError(f"its state has {size} values; the limit is {MAX_STATE_VALUES}")
        self.width = len(spec.fields) + size

    def __call__(self, candidates: Candidates, step: Step, words: Array, mine: Array) -> tuple[Array, Array]:
        """The token, and `words` with the state advanced. A row that is not `mine` runs on harmless values."""
        count = len(self.spec.fields)
        with self._blame():
            sampler = self._instance(jnp.where(mine, words[:count], self._example))
            if not self.spec.stateful:
                return _token(sampler.sample(candidates, step)), words
            resumed = mine & (step.generated > 0)
            state = jnp.where(resumed, words[count : self.width], self._pack(self._initial_state(sampler)))
            result = sampler.sample(candidates, dataclasses.replace(step, state=self._unpack(state)))
            if not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError("it has initial_state, so sample must return (token, state)")
            return _token(result[0]), jnp.concatenate([words[:count], self._pack(result[1]), words[self.width :]])

    def rehearse(self, kernels: VocabKernels, vocab_size: int, context: int) -> None:
        """Traces the sampler, so that a broken one is found before any weights are loaded."""

        def run(logits: Array, uniform: Array, count: Array, key: Array, history: Array, words: Array) -> Any:
            step = Step(uniform, count, count, None, key, history, count)
            return self(Candidates.of(logits, kernels), step, words, count > 0)

        shapes = [(vocab_size,), (), (), (2,), (1, context), (self.width,)]
        dtypes = [jnp.float32, jnp.float32, jnp.int32, jnp.uint32, jnp.int32, jnp.int32]
        jax.eval_shape(run, *map(jax.ShapeDtypeStruct, shapes, dtypes))

    def _instance(self, words: Array) -> Any:
        sampler: Any = object.__new__(self.spec.cls)  # Its __post_init__ is for the host, where values are concrete.
        for place, (name, field) in enumerate(self.spec.fields.items()):
            object.__setattr__(sampler, name, rec.from_words(words[place], _DTYPES[field.kind]))
        return sampler

    def _initial_state(self, sampler: Any) -> Any:
        return jax.tree.map(jnp.asarray, sampler.initial_state()) if self.spec.stateful else None

    def _pack(self, state: Any) -> Array:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, state))
        if (structure, _signature(leaves)) != (self._structure, _signature(self._leaves)):
            raise TypeError(
                f"sample must return a state like initial_state's {self._structure} of {_signature(self._leaves)}, "
                f"not {structure} of {_signature(leaves)}"
            )
        return jnp.concatenate([jnp.zeros(0, jnp.int32), *(rec.to_words(leaf).reshape(-1) for leaf in leaves)])

    def _unpack(self, words: Array) -> Any:
        leaves, start = [], 0
        for leaf in self._leaves:
            end = start + math.prod(leaf.shape)
            leaves.append(rec.from_words(words[start:end], leaf.dtype).reshape(leaf.shape))
            start = end
        return jax.tree.unflatten(self._structure, leaves)

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            methods = inspect.getmembers(self.spec.cls, inspect.isfunction)
            files = {method.__code__.co_filename for name, method in methods if not name.startswith("__")}
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
            place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else origin(self.spec.cls)
            problem = f"{type(error).__name__}: {first_line(error)}"
            if isinstance(error, jax.errors.JAXTypeError):
                problem += " Fields and logits are JAX values here: use jnp.where rather than if, and fixed shapes."
            raise ConfigError(f"sampler {self.spec.name!r} cannot be traced ({place}): {problem}") from error


def _token(result: Any) -> Array:
    if isinstance(result, tuple):
        raise TypeError("sample returned a tuple; to keep a state, add a method initial_state(self)")
    if not isinstance(result, Array | int | np.integer):
        raise TypeError(f"sample must return a token id, not {type(result).__name__}")
    token = jnp.asarray(result)
    if token.shape or not jnp.issubdtype(token.dtype, jnp.integer):
        raise TypeError(f"sample must return one integer token id, not {_signature([token])}")
    return token.astype(jnp.int32)


def _signature(leaves: list[Any]) -> str:
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
