"""The one decoder. Layers that are alike share a stack of weights, and a loop visits them by index."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jetstream_pt import kernels
from jetstream_pt.kernels import Pool, Spans, Target
from jetstream_pt.models.config import LayerKind, ModelConfig
from jetstream_pt.models.schedule import plan_loops, run_loops

Weights = Mapping[str, Any]  # A `kernels.Matrix` or `kernels.Norm` for each role of `ModelConfig.shapes`.


class Block(nnx.Module):
    """Every layer of one kind. `index` picks one of them, and `layer` is its place in the model."""

    def __init__(self, config: ModelConfig, target: Target, kind: LayerKind, weights: Weights) -> None:
        self.config, self.target, self.kind = config, target, kind
        self.weights = nnx.data(dict(weights))

    def __call__(
        self, x: jax.Array, pool: Pool, spans: Spans, rotation: jax.Array, index: jax.Array, layer: jax.Array
    ) -> tuple[jax.Array, Pool]:
        live = spans.num_tokens

        def norm(role: str, x: jax.Array) -> jax.Array:
            return kernels.rms_norm(self.target, x, self.weights[role], index, live) if role in self.weights else x

        attended, pool = self._attention(norm("attention_norm", x), pool, spans, rotation, index, layer)
        x = x + norm("attention_output_norm", attended)
        return x + norm("mlp_output_norm", self._mlp(norm("mlp_norm", x), index, live)), pool

    def _attention(
        self, x: jax.Array, pool: Pool, spans: Spans, rotation: jax.Array, index: jax.Array, layer: jax.Array
    ) -> tuple[jax.Array, Pool]:
        config, target, weights, live = self.config, self.target, self.weights, spans.num_tokens
        q, k, v = kernels.linear(target, x, [weights["q"], weights["k"], weights["v"]], index, live)
        if config.qk_norm:
            q = kernels.head_norm(target, q, weights["q_norm"], index, live)
            k = kernels.head_norm(target, k, weights["k_norm"], index, live)
        scale = config.attention_scale or config.head_dim**-0.5
        scoring = kernels.Scoring(scale, self.kind.window, config.attention_cap)
        attended, pool = kernels.attention(target, q, k, v, pool, layer, spans, scoring, rotation)
        return kernels.linear(target, attended, [weights["o"]], index, live)[0], pool

    def _mlp(self, x: jax.Array, index: jax.Array, live: jax.Array) -> jax.Array:
        config, weights = self.config, self.weights
        if not self.kind.experts:
            gate, up, down = weights["gate"], weights["up"], weights["down"]
            return kernels.mlp(self.target, x, gate, up, down, index, live, config.activation)
        return kernels.experts(
            self.target,
            x,
            weights["router"],
            weights["expert_gate"],
            weights["expert_up"],
            weights["expert_down"],
            index,
            live,
            top_k=config.active_experts,
            normalize=config.renormalize_experts,
            activation=config.activation,
        )


class Decoder(nnx.Module):
    """Layer i is the next one of `blocks[order[i]]`.

    `column_scale`, if given, multiplies the columns of the embedding: jetstream-pytorch quantizes it by column.
    """

    def __init__(
        self,
        config: ModelConfig,
        target: Target,
        weights: Weights,
        blocks: Sequence[Block],
        order: Sequence[int],
        kv_head_sources: tuple[int, ...],
        column_scale: jax.Array | None,
    ) -> None:
        self.kv_head_sources = kv_head_sources
        self.config, self.target, self.loops = config, target, plan_loops(order)
        self.weights = nnx.data(dict(weights))
        self.blocks = nnx.data(tuple(blocks))
        self.column_scale = nnx.data(column_scale)

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        return self.config.layers, len(self.kv_head_sources), self.config.head_dim

    def trunk(self, tokens: jax.Array, spans: Spans, pool: Pool) -> tuple[jax.Array, Pool]:
        config, target = self.config, self.target
        x = self._scale_columns(kernels.embed(target, tokens, self.weights["embedding"]))
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        rotations = {
            rope: kernels.rotation(target, spans.positions, rope.frequencies(config.head_dim), rope.amplitude)
            for rope in dict.fromkeys(block.kind.rope for block in self.blocks)
        }

        def step(
            kind: int, index: jax.Array, layer: jax.Array, state: tuple[jax.Array, Pool]
        ) -> tuple[jax.Array, Pool]:
            block = self.blocks[kind]
            return block(*state, spans, rotations[block.kind.rope], index, layer)

        x, pool = run_loops(self.loops, step, (x, pool))
        return kernels.rms_norm(target, x, self.weights["final_norm"], 0, spans.num_tokens), pool

    def head(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        if self.config.tied_head:
            hidden, table = self._scale_columns(hidden), self.weights["embedding"]
        else:
            table = self.weights["head"]
        return kernels.logits(self.target, hidden, table, live, self.config.logit_cap)

    def _scale_columns(self, x: jax.Array) -> jax.Array:
        return x if self.column_scale is None else (x * self.column_scale).astype(x.dtype)
