"""JetStream's engine API, for scripts that were written against jetstream-pytorch."""

from jetstream_pt.compat.create import create_pytorch_engine

__all__ = ["create_pytorch_engine"]
