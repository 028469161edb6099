"""The shape and sharding of the KV pool."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels.backend import AXIS, Target
from jetstream_pt.kernels.operands import Pool, PoolShard


def default_page_size(target: Target, max_length: int, slots: int) -> int:
    return target.backend.default_page_size(max_length, slots)


def abstract_pool(
    target: Target, layers: int, kv_heads: int, head_dim: int, page_size: int, pages: int, quantized: bool
) -> Pool:
    """A pool of sharded ShapeDtypeStructs, split by head. All zeros is a valid empty pool."""
    devices = target.mesh.size
    if kv_heads % devices:
        raise ConfigError(f"{kv_heads} KV heads cannot be split over {devices} devices")
    if layers * pages * page_size >= 2**31:
        raise ConfigError(f"{layers} layers of {pages} pages of {page_size} tokens exceed the limit of 2**31 positions")
    shard = PoolShard(layers, pages, page_size, kv_heads // devices, head_dim, target.dtype, quantized)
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
