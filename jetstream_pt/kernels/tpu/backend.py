"""Layouts of weights and of the pool on a TPU, and which kernel serves each."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import DTypeLike

from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels.operands import Buffer, Matrix, Pool, PoolShard, Scoring, Shard, Spans
from jetstream_pt.kernels.reference import ReferenceBackend, precision, to_int8
from jetstream_pt.kernels.tpu import head_cache, row_cache, tuning
from jetstream_pt.kernels.tpu.grouped_matmul import grouped_matmul
from jetstream_pt.kernels.tpu.tuning import LANES, Blocks, round_up

MAX_PAGE_SIZE = 2048
_TABLE_BYTES = 896 << 10  # The page table's share of a core's 1 MiB of scalar memory.
_INT8_CHIPS = ("TPU v5", "TPU v6")  # The others' matrix units multiply no integers.


def create_backend(devices: Sequence[Any], config: EngineConfig) -> "TpuBackend":
    if config.quantize_activation and config.quantize_type.endswith("blockwise"):
        raise ConfigError(f"on a TPU --quantize_activation needs a per-channel type, not {config.quantize_type}")
    tuned = tuning.load_tuned(tuning.tuned_path())
    return TpuBackend(device_kind=devices[0].device_kind, tuned=tuple(tuned.items()))


@dataclass(frozen=True, kw_only=True)
class TpuBackend(ReferenceBackend):
    """Weights are [outputs, inputs], and blockwise ones [inputs, outputs], so that a block's scales are a row.

    Every array is padded to whole tiles. XLA would otherwise store it transposed to save the padding, and then
    copy it for each Pallas call.
    """

    name: str = "tpu"
    device_kind: str
    tuned: tuple[tuple[str, Blocks], ...] = ()
    # Without a TPU, our kernels run in an interpreter and something must stand in for JAX's.
    interpret: Any = False
    ragged_kernel: Callable[..., Any] = ragged_paged_attention

    def default_page_size(self, max_length: int, slots: int) -> int:
        page_size = LANES
        while page_size < MAX_PAGE_SIZE and _table_bytes(slots, -(-max_length // page_size)) > _TABLE_BYTES:
            page_size *= 2
        return page_size

    def pool_buffers(self, shard: PoolShard) -> dict[str, Buffer]:
        unit, cache = (LANES, "an int8") if shard.quantized else (16, "a floating-point")
        if shard.page_size % unit or shard.page_size > MAX_PAGE_SIZE:
            raise ConfigError(
                f"on a TPU {cache} cache needs a --paged_attention_page_size that is a multiple of {unit} "
                f"and at most {MAX_PAGE_SIZE}, not {shard.page_size}"
            )
        sizes = shard.layers * shard.pages, shard.page_size, shard.kv_heads, shard.head_dim
        if not _by_row(shard):
            return {f"heads{i}": Buffer(shape, shard.dtype, 2) for i, shape in enumerate(head_cache.shapes(*sizes))}
        rows, scales = row_cache.shapes(*sizes)
        if shard.quantized:
            return {"rows": Buffer(rows, np.int8, 2), "scales": Buffer(scales, np.float32, 1)}
        return {"rows": Buffer(rows, shard.dtype, 2)}

    def to_plain(self, shard: PoolShard, pages: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if _by_row(shard):
            k, v = row_cache.unpack(pages["rows"], shard.kv_heads, shard.head_dim)
        else:
            k, v = head_cache.unpack(_cache(pages), shard.kv_heads, shard.head_dim)
        if not shard.quantized:
            return {"k": k, "v": v}
        k_scales, v_scales = row_cache.unpack_scales(pages["scales"].swapaxes(1, 2), shard.kv_heads)
        return {"k": k, "v": v, "k_scales": k_scales, "v_scales": v_scales}

    def from_plain(self, shard: PoolShard, plain: dict[str, jax.Array]) -> dict[str, jax.Array]:
        k, v = plain["k"], plain["v"]
        arrays = [row_cache.pack(k, v)] if _by_row(shard) else list(head_cache.pack(k, v))
        if shard.quantized:
            arrays.append(row_cache.pack_scales(plain["k_scales"], plain["v_scales"]).swapaxes(1, 2))
        return dict(zip(self.pool_buffers(shard), arrays, strict=True))

    def write(self, pool: Pool, k: jax.Array, v: jax.Array, destinations: jax.Array) -> Pool:
        if _by_row(pool.shard):
            arrays = row_cache.write(_cache(pool.arrays), k, v, destinations, self.interpret)
        else:
            arrays = head_cache.write(_cache(pool.arrays), k, v, destinations)
        return dataclasses.replace(pool, arrays=dict(zip(sorted(pool.arrays), arrays, strict=True)))

    def attend(self, q: jax.Array, pool: Pool, spans: Spans, scoring: Scoring) -> jax.Array:
        shard, (slots, pages) = pool.shard, spans.page_table.shape
        if _table_bytes(slots, pages) > _TABLE_BYTES:
            raise ConfigError(
                f"a page table of {slots} slots by {pages} pages takes {_table_bytes(slots, pages) >> 10} KiB, and a "
                f"TPU has room for {_TABLE_BYTES >> 10}: lower --batch_size or --max_cache_length, or use larger pages"
            )
        blocks = dict(self.tuned).get(self.tuning_key(q.shape[1], shard), tuning.default_blocks(self.device_kind))
        options = dataclasses.asdict(scoring)
        options.update(blocks=blocks, vmem_bytes=tuning.vmem_limit(self.device_kind))
        if _by_row(shard):
            return row_cache.attend(q, _cache(pool.arrays), spans, shard.kv_heads, interpret=self.interpret, **options)
        return head_cache.attend(q, _cache(pool.arrays), spans, shard.kv_heads, kernel=self.ragged_kernel, **options)

    def tuning_key(self, heads: int, shard: PoolShard) -> str:
        """Names the block sizes of attention over one device's heads."""
        dtype = "int8" if shard.quantized else shard.dtype.name
        return f"{self.device_kind}/{dtype}/{heads}x{shard.kv_heads}x{shard.head_dim}"

    def matrix_buffers(self, shard: Shard) -> tuple[Buffer, Buffer | None]:
        block = _block(shard)
        # A router has a few outputs, and padding them to 128 would have most of its reads be zeros.
        outputs = round_up(shard.outputs, LANES if shard.quantization or shard.outputs > LANES else 8)
        inputs = round_up(shard.inputs, math.lcm(LANES, block or 1))
        if shard.quantization is None:
            return Buffer((outputs, inputs), shard.dtype), None
        dtype = jnp.int4 if shard.quantization.bits == 4 else np.int8
        if block:
            return Buffer((inputs, outputs), dtype), Buffer((round_up(inputs // block, 8), outputs), np.float32)
        return Buffer((outputs, inputs), dtype), Buffer((1, outputs), np.float32)

    def pack(self, shard: Shard, values: np.ndarray, scales: np.ndarray | None, out: Sequence[np.ndarray]) -> None:
        sources = [values.T if _block(shard) else values] + ([] if scales is None else [scales.T])
        for source, buffer in zip(sources, out, strict=True):
            rows, columns = source.shape
            buffer[:rows, :columns], buffer[:rows, columns:], buffer[rows:] = source, 0, 0

    def embed(self, ids: jax.Array, table: Matrix, dtype: DTypeLike) -> jax.Array:
        block = _block(table.shard)
        rows = (table.values[0, :, ids] if block else table.values[0, ids])[:, : table.shard.inputs]
        if table.scales is None:
            return rows.astype(dtype)
        scales = jnp.repeat(table.scales[0, :, ids], block or 1, axis=1)[:, : table.shard.inputs]
        return (rows.astype(jnp.float32) * scales).astype(dtype)

    def matmul(self, x: jax.Array, matrix: Matrix, layer: jax.Array) -> jax.Array:
        if _block(matrix.shard):
            return self.grouped_matmul(x, matrix, layer, jnp.full(1, len(x), jnp.int32))
        # XLA fuses the slice and the conversion into the matmul's reads, as long as the scale comes after it.
        x, row_scales = self._operand(x, matrix)
        sums = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
        weights = matrix.values[layer].astype(x.dtype)
        y = jnp.einsum("ti,oi->to", x, weights, precision=precision(x.dtype), preferred_element_type=sums)
        y = y if matrix.scales is None else y * matrix.scales[layer]
        return (y * row_scales)[:, : matrix.shard.outputs]

    def grouped_matmul(self, x: jax.Array, matrix: Matrix, layer: jax.Array, sizes: jax.Array) -> jax.Array:
        x, row_scales = self._operand(x, matrix)
        y = grouped_matmul(
            x,
            matrix.values,
            matrix.scales,
            sizes,
            layer * matrix.spec.experts,
            block=_block(matrix.shard),
            vmem_bytes=tuning.vmem_limit(self.device_kind),
            interpret=self.interpret,
        )
        return (y * row_scales)[:, : matrix.shard.outputs]

    def _operand(self, x: jax.Array, matrix: Matrix) -> tuple[jax.Array, jax.Array | float]:
        """`x` as wide as the stored weights, in int8 if they ask for that, and the scale of each row."""
        stored = matrix.values.shape[1 if _block(matrix.shard) else 2]
        x = jnp.pad(x, ((0, 0), (0, stored - x.shape[1])))
        if not (matrix.shard.quantization and matrix.shard.quantization.activations):
            return x, 1.0
        # One scale for a whole row: finer ones would cut the matrix unit's sums short, and its speed with them.
        ints, scales = to_int8(x)
        native = self.device_kind.startswith(_INT8_CHIPS) and not _block(matrix.shard)
        return ints if native else ints.astype(x.dtype), scales


def _block(shard: Shard) -> int | None:
    return shard.quantization.block if shard.quantization else None


def _by_row(shard: PoolShard) -> bool:
    """Whether the cache is one that JAX's kernel cannot read. That kernel has run on hardware, so it comes first."""
    return shard.quantized or shard.head_dim > LANES


def _cache(arrays: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(arrays[name] for name in sorted(arrays))


def _table_bytes(slots: int, pages: int) -> int:
    return 4 * round_up(slots, 8) * round_up(pages, LANES)
