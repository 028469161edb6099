"""A floating-point KV cache with heads of up to 128, laid out for JAX's ragged paged attention.

That kernel wants heads of 128 lanes, and 1, 2, 4 or a multiple of 8 of them. Padding to those rules would
cost Llama-2-13B on eight chips 37% of its cache, and a model with heads of 64 half of it. So small heads sit
side by side in one row of lanes, and an awkward count is held in several arrays: five heads are four and one.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jetstream_pt.kernels.operands import Spans
from jetstream_pt.kernels.tpu.tuning import LANES, Blocks, round_up

Cache = tuple[jax.Array, ...]  # Each [pages, page size, 2 * rows, lanes], with keys and values alternating.


def _fold(kv_heads: int, head_dim: int) -> int:
    """Heads that share a row of lanes."""
    return max(1, min(kv_heads, LANES // head_dim))


def shapes(pages: int, page_size: int, kv_heads: int, head_dim: int) -> list[tuple[int, ...]]:
    """The cache of one device."""
    fold = _fold(kv_heads, head_dim)
    rows = -(-kv_heads // fold)
    parts = (rows // 8 * 8, rows & 4, rows & 2, rows & 1)
    return [(pages, page_size, 2 * part, round_up(fold * head_dim, LANES)) for part in parts if part]


def _pad_axis(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)])


def pack(k: jax.Array, v: jax.Array) -> Cache:
    """k and v, [..., kv heads, head size], as each array of the cache holds them."""
    *tokens, kv_heads, head_dim = k.shape
    fold, axis = _fold(kv_heads, head_dim), len(tokens)
    rows = [_pad_axis(_pad_axis(x, axis, fold).reshape(*tokens, -1, fold * head_dim), axis + 1, LANES) for x in (k, v)]
    both = jnp.stack(rows, axis=-2).reshape(*tokens, -1, LANES)
    ends = itertools.accumulate(shape[2] for shape in shapes(0, 0, kv_heads, head_dim))
    return tuple(jnp.split(both, list(ends)[:-1], axis=axis))


def unpack(pages: Cache, kv_heads: int, head_dim: int) -> list[jax.Array]:
    """The inverse of `pack`."""
    both = jnp.concatenate(pages, axis=-2)[..., : _fold(kv_heads, head_dim) * head_dim]
    return [both[..., i::2, :].reshape(*both.shape[:-2], -1, head_dim)[..., :kv_heads, :] for i in (0, 1)]


def write(cache: Cache, k: jax.Array, v: jax.Array, destinations: jax.Array) -> Cache:
    """Stores k and v, [tokens, kv heads, head size], in place."""
    where = jnp.divmod(destinations, cache[0].shape[1])
    # Only padding tokens collide, and nobody reads what they leave.
    pairs = zip(cache, pack(k, v), strict=True)
    return tuple(part.at[where].set(fresh.astype(part.dtype), unique_indices=True) for part, fresh in pairs)


def _from_window(spans: Spans, window: int, page_size: int) -> Spans:
    """Drops each span's pages that lie behind the window, which the kernel would fetch only to mask them."""
    behind = jnp.maximum(spans.lengths - jnp.diff(spans.starts) - window + 1, 0) // page_size
    table = spans.page_table
    for bit in range((table.shape[1] - 1).bit_length()):  # A TPU rolls whole rows quickly, and gathers slowly.
        table = jnp.where((behind[:, None] >> bit) & 1, jnp.roll(table, -(1 << bit), axis=1), table)
    return spans._replace(page_table=table, lengths=spans.lengths - behind * page_size)


def attend(
    q: jax.Array,
    cache: Cache,
    spans: Spans,
    kv_heads: int,
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    blocks: Blocks,
    vmem_bytes: int,
    kernel: Callable[..., Any],
) -> jax.Array:
    """Attention for q, [tokens, heads, head size]. `kernel` has the signature of `ragged_paged_attention`."""
    tokens, heads, head_dim = q.shape
    fold, group = _fold(kv_heads, head_dim), heads // kv_heads
    # A query is zero outside the lanes of its own head, so its neighbours' keys add nothing to its scores.
    own = jnp.eye(fold, dtype=bool)[:, None, :, None]
    q = _pad_axis(q, 1, fold * group).reshape(tokens, -1, fold, group, 1, head_dim)
    q = _pad_axis(jnp.where(own, q, 0).reshape(tokens, -1, fold * head_dim), 2, LANES)

    if window is not None:
        spans = _from_window(spans, window, cache[0].shape[1])

    # The kernel starts to fetch its first span before it counts them, and must not exit with a copy in flight.
    count = jnp.maximum(spans.num_spans, 1)
    lengths = jnp.maximum(spans.lengths, 1)
    starts = jnp.maximum(spans.starts, jnp.arange(spans.starts.shape[0]) > 0)

    outputs, done = [], 0
    for part in cache:
        width = part.shape[2] // 2 * fold * group
        # The kernel names no precision, and a TPU would round float32 operands to bfloat16.
        with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else None):
            out = kernel(
                q[:, done : done + width],
                part,
                lengths,
                spans.page_table,
                starts,
                count,
                sm_scale=scale,
                sliding_window=window,
                soft_cap=soft_cap,
                num_queries_per_block=min(blocks.queries, tokens),
                num_kv_pages_per_block=max(1, min(blocks.keys // part.shape[1], spans.page_table.shape[1])),
                vmem_limit_bytes=vmem_bytes,
            )
        outputs.append(out)
        done += width
    out = jnp.concatenate(outputs, axis=1)[..., : fold * head_dim].reshape(tokens, -1, fold, group, fold, head_dim)
    out = jnp.where(own, out, 0).sum(axis=4).reshape(tokens, -1, head_dim)[:, :heads]
    # Rows of padding hold whatever was in vector memory.
    return jnp.where(jnp.arange(tokens)[:, None, None] < spans.num_tokens, out, 0)
