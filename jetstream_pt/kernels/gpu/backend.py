"""What a GPU does differently from the reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jetstream_pt.config import EngineConfig
from jetstream_pt.kernels.gpu.paged_attention import paged_attention
from jetstream_pt.kernels.operands import Pool, Scoring, Spans
from jetstream_pt.kernels.reference import ReferenceBackend


def create_backend(devices: Sequence[Any], config: EngineConfig) -> "GpuBackend":
    return GpuBackend()


@dataclass(frozen=True, kw_only=True)
class GpuBackend(ReferenceBackend):
    """Keeps the reference's layouts: a token's head is contiguous, which is all that the kernel's loads need."""

    name: str = "gpu"
    interpret: bool = False  # Runs the kernel without a GPU.

    def attend(self, q: jax.Array, pool: Pool, spans: Spans, scoring: Scoring) -> jax.Array:
        return paged_attention(q, pool, spans, scoring, interpret=self.interpret)
