"""Lays out weights and the pool for the C++ kernels, and calls them."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels.cpu.library import Library
from jetstream_pt.kernels.operands import (
    Activation,
    Buffer,
    ClampedSwiGLU,
    DeltaWeights,
    LowRank,
    Matrix,
    Norm,
    Pool,
    PoolShard,
    Routing,
    Scoring,
    Shard,
    Spans,
    States,
    StateSpans,
)
from jetstream_pt.kernels.quantization import exponents

_CHUNK = 32  # kChunk in matmul.h
_TILE = 16  # kTile in attention.cc
_POOL_BITS = 14  # kPoolBits in attention.cc
_NO_WINDOW = 2**31 - 1
_NO_VECTOR = np.zeros(0, np.float32)


@dataclass(frozen=True)
class CpuBackend:
    """Activations are float32. matmul.h describes the layout of weights, and attention.cc that of the pool."""

    library: Library
    name: str = "cpu"
    integer_attention: bool = False  # Holds a bfloat16 pool as int16, and rounds what multiplies it likewise.
    tile_width: ClassVar[int] = 1

    @functools.cached_property
    def _panel(self) -> int:
        return self._constant("panel_width")

    def _pair(self, dtype: DTypeLike) -> int:
        if dtype == np.int16:
            return 2
        return self._constant("interleaved_rows") if dtype == np.uint16 else 1

    def _constant(self, kernel: str) -> int:
        value = np.zeros((), np.int32)
        self.library.run(kernel, [value], [])
        return int(value)

    @property
    def state_strip(self) -> int:
        name = self.library.instruction_set
        return 64 if name.startswith("avx512") else 32 if name == "avx2" else 16  # kStrip in delta_rule.cc

    def default_page_size(self, max_length: int, slots: int) -> int:
        return _TILE

    def pool_buffers(self, shard: PoolShard) -> dict[str, Buffer]:
        if shard.page_size % _TILE:
            raise ConfigError(
                f"--paged_attention_page_size must be a multiple of {_TILE} on CPU, not {shard.page_size}"
            )
        tiles = (shard.layers * shard.pages, shard.kv_heads, shard.page_size // _TILE, 2)
        dtype = np.int8 if shard.quantized else _carrier(shard.dtype)
        dtype = np.int16 if self.integer_attention and dtype == np.uint16 else dtype
        buffers = {"kv": Buffer((*tiles, _TILE * (shard.head_dim + -shard.head_dim % _TILE)), dtype, head_axis=1)}
        if dtype in (np.int8, np.int16):
            buffers["scales"] = Buffer((*tiles, _TILE), np.float32, head_axis=1)
        return buffers

    def to_plain(self, shard: PoolShard, pages: dict[str, jax.Array]) -> dict[str, jax.Array]:
        kv = pages["kv"]
        tiles, tokens = kv.shape[:3], (len(kv), shard.kv_heads, shard.page_size)
        pair = self._pair(kv.dtype)
        k = kv[..., 0, :].reshape(*tiles, -1, _TILE, pair).swapaxes(-2, -3)
        v = kv[..., 1, :].reshape(*tiles, _TILE // pair, -1, pair).swapaxes(-1, -2)
        plain = {name: x.reshape(*tokens, -1)[..., : shard.head_dim].swapaxes(1, 2) for name, x in (("k", k), ("v", v))}
        names = "k" if shard.latent else "kv"
        if "scales" not in pages:
            return {name: plain[name].view(shard.dtype) for name in names}
        scales = {
            f"{name}_scales": pages["scales"][..., i, :].reshape(tokens).swapaxes(1, 2) for i, name in enumerate(names)
        }
        if shard.quantized:
            return {name: plain[name] for name in names} | scales
        return {name: (plain[name] * scales[f"{name}_scales"][..., None]).astype(shard.dtype) for name in names}

    def from_plain(self, shard: PoolShard, plain: dict[str, jax.Array]) -> dict[str, jax.Array]:
        tiles, names = (len(plain["k"]), shard.kv_heads, shard.page_size // _TILE), "kk" if shard.latent else "kv"
        dtype, padding = self.pool_buffers(shard)["kv"].dtype, [(0, 0)] * 3 + [(0, -shard.head_dim % _TILE)]
        if dtype == np.int16:
            vectors, plain = plain, {}
            for name, x in vectors.items():
                plain[name], plain[f"{name}_scales"] = _to_steps(x)
        k, v = (jnp.pad(plain[name].view(dtype).swapaxes(1, 2), padding) for name in names)
        pair = self._pair(dtype)
        k = k.reshape(*tiles, _TILE, -1, pair).swapaxes(-2, -3)
        v = v.reshape(*tiles, _TILE // pair, pair, -1).swapaxes(-1, -2)
        pages = {"kv": jnp.stack([x.reshape(*tiles, -1) for x in (k, v)], axis=3)}
        if "k_scales" in plain:
            scales = [plain[f"{name}_scales"].swapaxes(1, 2).reshape(*tiles, _TILE) for name in names]
            pages["scales"] = jnp.stack(scales, axis=3)
        return pages

    def matrix_buffers(self, shard: Shard) -> tuple[Buffer, Buffer | None, Buffer | None]:
        panels, quantization = -(-shard.outputs // self._panel), shard.quantization
        values = Buffer((panels, -(-shard.inputs // _CHUNK) * _bits(shard), self._panel), np.uint32)
        if quantization is None:
            return values, None, None
        by_block, dtype = (
            (panels, quantization.blocks(shard.inputs), self._panel),
            quantization.scale_dtype(shard.dtype),
        )
        scales = Buffer(by_block, np.int8 if dtype == np.uint8 else _carrier(dtype))
        return values, scales, Buffer(by_block, np.int8) if quantization.zero_points else None

    def pack(
        self,
        shard: Shard,
        values: np.ndarray,
        scales: np.ndarray | None,
        out: Sequence[np.ndarray],
        zeros: np.ndarray | None = None,
    ) -> None:
        quantization, step = shard.quantization, 512  # Outputs at a time: whole panels, and small temporaries.
        for start in range(0, shard.outputs, step):
            rows = values[start : start + step]
            rows = _padded(
                rows.view(np.int8) if quantization else rows.astype(shard.dtype, copy=False), self._panel, _CHUNK
            )
            panels = out[0][start // self._panel : (start + step) // self._panel]
            if quantization and quantization.encoding == "e4m3":
                panels.view(np.uint16).reshape(len(panels), -1, self._panel)[...] = self._panels(rows.view(np.uint16))
                continue
            words: np.ndarray = rows.view(np.uint32)
            if _bits(shard) == 8:
                words = words ^ 0x80808080
            elif _bits(shard) == 4:
                nibbles = (words & 0x0F0F0F0F) ^ 0x08080808
                words = nibbles[:, ::2] | nibbles[:, 1::2] << 4
            panels[...] = self._panels(words)
        if quantization and scales is not None:
            scales = exponents(scales) if quantization.encoding == "e2m1" else scales
            out[1].view(quantization.scale_dtype(shard.dtype))[...] = self._panels(_padded(scales, self._panel, 1))
        if zeros is not None:
            out[2][...] = self._panels(_padded(zeros, self._panel, 1))

    def _panels(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1, self._panel, rows.shape[1]).swapaxes(1, 2)

    def embed(self, ids: jax.Array, table: Matrix, dtype: DTypeLike) -> jax.Array:
        arrays, numbers = _arguments([table])
        return self.library.call("embed", [_floats(len(ids), table.shard.inputs)], [ids, *arrays], numbers)[0]

    def rms_norm(self, x: jax.Array, norm: Norm, layer: jax.Array, live: jax.Array) -> jax.Array:
        return self.library.call("rms_norm", [_floats(*x.shape)], [x, norm.weight, layer, live], [norm.epsilon])[0]

    def layer_norm(
        self, x: jax.Array, weight: jax.Array, bias: jax.Array, epsilon: float, live: jax.Array
    ) -> jax.Array:
        return self.library.call("layer_norm", [_floats(*x.shape)], [x, weight, bias, live], [epsilon])[0]

    def linear(
        self, x: jax.Array, matrices: Sequence[Matrix], layer: jax.Array, live: jax.Array, dtype: DTypeLike
    ) -> Sequence[jax.Array]:
        arrays, numbers = _arguments(matrices)
        results = [_floats(len(x), matrix.shard.outputs) for matrix in matrices]
        return self.library.call("linear", results, [x, layer, live, *arrays], numbers)

    def low_rank_dtype(self, dtype: np.dtype) -> DTypeLike:
        return _carrier(dtype)

    def low_rank(
        self,
        x: jax.Array,
        ys: Sequence[jax.Array],
        stacks: Sequence[LowRank],
        choices: jax.Array,
        layer: jax.Array,
        live: jax.Array,
    ) -> Sequence[jax.Array]:
        arrays = [array for y, stack in zip(ys, stacks, strict=True) for array in (y, *stack)]
        results, aliases = [_floats(*y.shape) for y in ys], {4 + 4 * index: index for index in range(len(ys))}
        return self.library.call("low_rank", results, [x, choices, layer, live, *arrays], (), aliases)

    def head_linear(self, x: jax.Array, matrix: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        (arrays, numbers), heads = _arguments([matrix]), matrix.spec.experts
        result = _floats(len(x), heads * matrix.shard.outputs)
        return self.library.call("head_linear", [result], [x, layer, live, *arrays], [heads, *numbers])[0]

    def gate(self, gate: jax.Array, up: jax.Array, activation: Activation, live: jax.Array) -> jax.Array:
        return self.library.call("gate", [_floats(*up.shape)], [gate, up, live], _gating(activation), {0: 0})[0]

    def gelu(self, x: jax.Array, exact: bool, live: jax.Array) -> jax.Array:
        return self.library.call("gelu", [_floats(*x.shape)], [x, live], [exact], {0: 0})[0]

    def mlp(
        self, x: jax.Array, matrices: Sequence[Matrix], layer: jax.Array, live: jax.Array, activation: Activation
    ) -> jax.Array:
        gate, up = self.linear(x, matrices[:2], layer, live, x.dtype)
        return self.linear(self.gate(gate, up, activation, live), matrices[2:], layer, live, x.dtype)[0]

    def soft_cap(self, x: jax.Array, cap: float, live: jax.Array) -> jax.Array:
        return self.library.call("soft_cap", [_floats(*x.shape)], [x, live], [cap], {0: 0})[0]

    def rotation(self, positions: jax.Array, frequencies: jax.Array, scale: float) -> jax.Array:
        table = _floats(len(positions), 2 * len(frequencies))
        return self.library.call("rotation", [table], [positions, frequencies], [scale])[0]

    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array | None,
        pool: Pool,
        first_page: jax.Array,
        spans: Spans,
        scoring: Scoring,
        rotation: jax.Array | None,
        sinks: jax.Array | None = None,
    ) -> tuple[jax.Array, Pool]:
        shard, names = pool.shard, sorted(pool.arrays)
        arrays = [pool.arrays[name] for name in names]
        rotation = jnp.zeros((len(q), 0), jnp.float32) if rotation is None else rotation
        layout = [spans.destinations, spans.starts, spans.lengths, spans.page_table, spans.num_spans, first_page]
        inputs = [q, k, k if v is None else v, rotation, *layout, _NO_VECTOR if sinks is None else sinks]
        window = min(scoring.window or _NO_WINDOW, _NO_WINDOW)
        out, *updated = self.library.call(
            "attention",
            [_floats(*q.shape), *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)],
            [*inputs, *arrays],
            [shard.head_dim, shard.pages, window, scoring.scale, scoring.soft_cap or 0, scoring.chunked, shard.latent],
            {len(inputs) + index: 1 + index for index in range(len(arrays))},
        )
        return out, dataclasses.replace(pool, arrays=dict(zip(names, updated, strict=True)))

    def full_attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, head_dim: int, rotation: jax.Array | None, live: jax.Array
    ) -> jax.Array:
        rotation = jnp.zeros((len(q), 0), jnp.float32) if rotation is None else rotation
        return self.library.call("full_attention", [_floats(*q.shape)], [q, k, v, rotation, live], [head_dim])[0]

    def delta_rule(
        self,
        x: jax.Array,
        strengths: jax.Array,
        steps: jax.Array,
        weights: DeltaWeights,
        states: States,
        first_state: jax.Array,
        spans: StateSpans,
    ) -> tuple[jax.Array, States]:
        inputs = [x, strengths, steps, *weights, first_state, *spans]
        results = [_floats(len(x), steps.shape[1] * states.matrices.shape[4])]
        results += [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in states]
        aliases = {len(inputs) + index: 1 + index for index in range(len(states))}
        out, *updated = self.library.call("delta_rule", results, [*inputs, *states], (), aliases)
        return out, States(*updated)

    def route(
        self, logits: jax.Array, bias: jax.Array | None, routing: Routing, live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        shape = len(logits), routing.top_k
        inputs = [logits, _NO_VECTOR if bias is None else bias, live]
        numbers = [routing.function == "sigmoid", routing.normalize, routing.scale, routing.groups, routing.top_groups]
        results = [jax.ShapeDtypeStruct(shape, np.int32), _floats(*shape)]
        choices, weights = self.library.call("route", results, inputs, numbers)
        return choices, weights

    def experts(
        self,
        x: jax.Array,
        choices: jax.Array,
        weights: jax.Array,
        matrices: Sequence[Matrix],
        layer: jax.Array,
        live: jax.Array,
        activation: Activation,
    ) -> jax.Array:
        arrays, numbers = _arguments(matrices)
        numbers = [matrices[0].spec.experts, *_gating(activation), *numbers]
        inputs = [x, choices, weights, layer, live, *arrays]
        return self.library.call("experts", [_floats(*x.shape)], inputs, numbers)[0]


def _arguments(matrices: Sequence[Matrix]) -> tuple[list[Any], list[float]]:
    """What the constructor of Weights reads."""
    absent = np.zeros((0, 0), np.float32)
    arrays: list[Any] = []
    numbers: list[float] = []
    for matrix in matrices:
        quantization = matrix.shard.quantization
        leaves = matrix.values, matrix.scales, matrix.bias, matrix.zeros, matrix.order
        arrays += [absent if array is None else array for array in leaves]
        numbers += [matrix.shard.outputs, _bits(matrix.shard)]
        numbers += [quantization.block or 0, quantization.activations] if quantization else [0, 0]
        numbers.append(bool(quantization and quantization.encoding != "int"))
    return arrays, numbers


def _to_steps(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """bfloat16 vectors as int16 and a power of two each, which PoolStep in attention.cc explains."""
    exponent = jnp.maximum((x.view(np.uint16) & 0x7FFF).max(-1) >> 7, 32).astype(np.int32)
    step = jnp.where(exponent < 255, ((exponent + 1 - _POOL_BITS) << 23).view(np.float32), np.nan)
    return jnp.rint(x.astype(np.float32) / step[..., None]).astype(np.int16), step


def _bits(shard: Shard) -> int:
    return shard.quantization.bits if shard.quantization else 8 * shard.dtype.itemsize


def _carrier(dtype: np.dtype) -> type:
    return np.float32 if dtype == np.float32 else np.uint16


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _gating(activation: Activation) -> list[float]:
    """What the constructor of Gate reads."""
    if isinstance(activation, ClampedSwiGLU):
        return [2, activation.alpha, activation.limit]
    return [{"silu": 0, "gelu_tanh": 1, "sigmoid": 3}[activation], 0, 0]


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Contiguous, with zeros up to multiples of `rows` and `columns`."""
    extra = ((0, -array.shape[0] % rows), (0, -array.shape[1] % columns))
    return np.ascontiguousarray(np.pad(array, extra) if extra[0][1] or extra[1][1] else array)
