"""The KV pool: its shape, its sharding, and pages in a form that any other pool can take."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels.backend import AXIS, Target
from jetstream_pt.kernels.operands import Pool, PoolShard
from jetstream_pt.kernels.partitions import Peers

_PLAIN = PartitionSpec(None, None, None, AXIS)


def default_page_size(target: Target, max_length: int, slots: int) -> int:
    return target.backend.default_page_size(max_length, slots)


def abstract_pool(
    target: Target,
    layers: int,
    kv_heads: int,
    head_dim: int,
    page_size: int,
    pages: int,
    quantized: bool,
    latent: bool = False,
    partitions: int = 1,
) -> Pool:
    """A pool of sharded ShapeDtypeStructs, split by head. All zeros is a valid empty pool."""
    devices = target.mesh.size
    if kv_heads % devices:
        raise ConfigError(f"{kv_heads} KV heads cannot be split over {devices} devices")
    if max(layers, partitions) * pages * page_size >= 2**31:
        most = f"{layers} layers" if layers >= partitions else f"{partitions} partitions"
        raise ConfigError(f"{most} of {pages} pages of {page_size} tokens exceed the limit of 2**31 positions")
    sizes = layers, pages, page_size, kv_heads // devices, head_dim
    shard = PoolShard(*sizes, target.dtype, quantized, latent, partitions)
    specs = pool_partitions(target, shard).arrays
    arrays: dict = {}
    for name, buffer in target.backend.pool_buffers(shard).items():
        shape = [size * devices if axis == buffer.head_axis else size for axis, size in enumerate(buffer.shape)]
        sharding = NamedSharding(target.mesh, specs[name])  # type: ignore[arg-type]
        arrays[name] = jax.ShapeDtypeStruct(tuple(shape), buffer.dtype, sharding=sharding)
    return Pool(arrays, shard)


def pool_partitions(target: Target, shard: PoolShard) -> Pool:
    """A pool whose leaves are PartitionSpecs."""
    buffers = target.backend.pool_buffers(shard)
    specs: dict = {name: PartitionSpec(*[None] * buffer.head_axis, AXIS) for name, buffer in buffers.items()}
    return Pool(specs, shard)


def read_pages(target: Target, pool: Pool, pages: jax.Array) -> dict[str, jax.Array]:
    """N pages of every layer, without loss and split by head.

    "k" and "v" are [layers, N, page_size, kv_heads, head_dim]. An int8 pool adds "k_scales" and "v_scales", float32
    and without the last axis. A latent pool has only the keys and their scales.
    """

    def local(pool: Pool, pages: jax.Array) -> dict[str, jax.Array]:
        first_pages = jnp.arange(pool.shard.layers)[:, None] * pool.shard.pages
        stored = Peers(target.mesh.size, pool.shard.partitions).read(pool, first_pages, pages)
        plain = target.backend.to_plain(pool.shard, stored)
        return {name: x.reshape(pool.shard.layers, len(pages), *x.shape[1:]) for name, x in plain.items()}

    read_on_shards = target.on_shards(local, (pool_partitions(target, pool.shard), PartitionSpec()), _PLAIN)
    return read_on_shards(replace(pool, states=None), pages)


def write_pages(target: Target, pool: Pool, pages: jax.Array, plain: dict[str, jax.Array]) -> Pool:
    """Stores what `read_pages` gave. Only page 0 may be named twice."""

    def local(pool: Pool, pages: jax.Array, plain: dict[str, jax.Array]) -> Pool:
        rows = _rows(target, pool.shard, pages)
        stored = target.backend.from_plain(pool.shard, {name: x.reshape(-1, *x.shape[2:]) for name, x in plain.items()})
        return Pool({name: array.at[rows].set(stored[name]) for name, array in pool.arrays.items()}, pool.shard)

    layout = pool_partitions(target, pool.shard)
    write_on_shards = target.on_shards(local, (layout, PartitionSpec(), _PLAIN), layout)
    return replace(write_on_shards(replace(pool, states=None), pages, plain), states=pool.states)


def copy_page(target: Target, pool: Pool, source: jax.Array, destination: jax.Array) -> Pool:
    """Copies one page of every layer over another of its partition, in place."""

    def local(pool: Pool, source: jax.Array, destination: jax.Array) -> Pool:
        # By rows, since XLA would copy the whole pool to view it by layer and page.
        read, written = (_rows(target, pool.shard, page[None]) for page in (source, destination))
        return Pool({name: array.at[written].set(array[read]) for name, array in pool.arrays.items()}, pool.shard)

    layout = pool_partitions(target, pool.shard)
    copy_on_shards = target.on_shards(local, (layout, PartitionSpec(), PartitionSpec()), layout)
    return replace(copy_on_shards(replace(pool, states=None), source, destination), states=pool.states)


def _rows(target: Target, shard: PoolShard, pages: jax.Array) -> jax.Array:
    pages = Peers(target.mesh.size, shard.partitions).local(pages)
    return (jnp.arange(shard.layers)[:, None] * shard.pages + pages).reshape(-1)
