"""A floating-point KV cache with heads of up to 128, laid out for JAX's ragged paged attention.

That kernel wants heads of 128 lanes, and 1, 2, 4 or a multiple of 8 of them. Padding to those rules would
cost Llama-2-13B on eight chips 37% of its cache, and a model with heads of 64 half of it. So small heads sit
side by side in one row of lanes, and an awkward count is held in several arrays: five heads are four and one.
"""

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


def write(cache: Cache, k: jax.Array, v: jax.Array, destinations: jax.Array) -> Cache:
    """Stores k and v, [tokens, kv heads, head size], in place."""
    tokens, kv_heads, head_dim = k.shape
    fold, page_size = _fold(kv_heads, head_dim), cache[0].shape[1]
    rows = [_pad_axis(_pad_axis(x, 1, fold).reshape(tokens, -1, fold * head_dim), 2, LANES) for x in (k, v)]
    fresh = jnp.stack(rows, axis=2).reshape(tokens, -1, cache[0].shape[3]).astype(cache[0].dtype)
    page, offset = jnp.divmod(destinations, page_size)
    written, done = [], 0
    for part in cache:
        # Only padding tokens collide, and nobody reads what they leave.
        written.append(part.at[page, offset].set(fresh[:, done : done + part.shape[2]], unique_indices=True))
        done += part.shape[2]
    return tuple(written)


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

    # The kernel starts to fetch its first span before it counts them, and must not exit with a copy in flight.
    count = jnp.maximum(spans.num_spans, 1)
    lengths = jnp.maximum(spans.lengths, 1)
    starts = jnp.maximum(spans.starts, jnp.arange(spans.starts.shape[0]) > 0)

    outputs, done = [], 0
    for part in cache:
        width = part.shape[2] // 2 * fold * group
        outputs.append(
            kernel(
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
        )
        done += width
    out = jnp.concatenate(outputs, axis=1)[..., : fold * head_dim].reshape(tokens, -1, fold, group, fold, head_dim)
    out = jnp.where(own, out, 0).sum(axis=4).reshape(tokens, -1, head_dim)[:, :heads]
    # Rows of padding hold whatever was in vector memory.
    return jnp.where(jnp.arange(tokens)[:, None, None] < spans.num_tokens, out, 0)
