"""Runs a model over one sequence without the engine."""

import jax
import jax.numpy as jnp
import numpy as np

from jetstream_pt import kernels
from jetstream_pt.config import EngineConfig
from jetstream_pt.weights import load_model, open_model

PAGE_SIZE = 16
TOKENS = np.random.default_rng(0).integers(0, 300, 24)


def load(folder="", devices=1, tensors=None, **flags):
    config = EngineConfig(model_id=str(folder), **({"bf16_enable": False} | flags))
    target = kernels.pick_target(jax.devices()[:devices], config)
    source = open_model(config)
    return source, target, load_model(source, config, target, tensors)


@jax.jit
def _step(model, tokens, spans, pool):
    hidden, pool = model.trunk(tokens, spans, pool)
    return model.head(hidden, spans.num_tokens), pool


def logits_of(folder="", devices=1, tokens=TOKENS, chunk=12, tensors=None, **flags):
    """[tokens, vocabulary], computed in chunks so that later ones read the pool."""
    source, target, model = load(folder, devices, tensors, **flags)
    pages = -(-len(tokens) // PAGE_SIZE)
    abstract = kernels.abstract_pool(target, *model.kv_shape, PAGE_SIZE, pages + 1, False)
    pool = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype), leaf.sharding), abstract)
    results = []
    for start in range(0, len(tokens), chunk):
        positions = np.arange(start, min(start + chunk, len(tokens)))
        count = len(positions)
        fields = (positions, [0] * count, positions + PAGE_SIZE, [0, count], [start + count])
        fields += ([range(1, pages + 1)], [1], [count])
        spans = kernels.Spans(*(np.array(field, np.int32) for field in fields))
        logits, pool = _step(model, np.array(tokens, np.int32)[positions], spans, pool)
        assert logits.dtype == jnp.float32
        results.append(np.asarray(logits)[:, : source.config.vocab_size])
    return np.concatenate(results)


def assert_same_weights(first, second):
    """Of two results of `load`."""
    for one, other in zip(jax.tree.leaves(first[2]), jax.tree.leaves(second[2]), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
