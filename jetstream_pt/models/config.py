"""The settings of the one decoder. A model family is a way of filling them in."""

import math
from dataclasses import dataclass
from typing import Literal

from jetstream_pt.models.rope import Rope


@dataclass(frozen=True)
class LayerKind:
    """What may differ between the layers of one model."""

    rope: Rope
    window: int | None = None  # A token attends to this many positions, its own included.
    experts: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    max_positions: int
    layer_kinds: tuple[LayerKind, ...]

    activation: Literal["silu", "gelu_tanh"] = "silu"
    tied_head: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    norm_eps: float = 1e-5
    norm_offset: float = 0.0  # Norms multiply by this plus the stored weight.
    output_norms: bool = False  # Attention and MLP outputs are normed before they join the residual stream.

    attention_scale: float | None = None  # Default: 1 / sqrt(head_dim).
    attention_cap: float | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False

    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    renormalize_experts: bool = True

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.weights().values()))

    def shapes(self, layer: int | None) -> dict[str, tuple[int, ...]]:
        """The weights of one layer, or with None those outside the layers, by role. Matrices are [out, in]."""
        width = self.width
        if layer is None:
            table = (self.vocab_size, width)
            return {"embedding": table, "final_norm": (width,)} | ({} if self.tied_head else {"head": table})
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {"attention_norm": (width,), "mlp_norm": (width,)}
        shapes |= {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
        if self.qkv_bias:
            shapes |= {"q_bias": (queries,), "k_bias": (keys,), "v_bias": (keys,)}
        if self.output_bias:
            shapes |= {"o_bias": (width,)}
        if self.qk_norm:
            shapes |= {"q_norm": (self.head_dim,), "k_norm": (self.head_dim,)}
        if self.output_norms:
            shapes |= {"attention_output_norm": (width,), "mlp_output_norm": (width,)}
        if self.layer_kinds[layer].experts:
            up = (self.experts, self.expert_width, width)
            down = (self.experts, width, self.expert_width)
            return shapes | {"router": (self.experts, width), "expert_gate": up, "expert_up": up, "expert_down": down}
        return shapes | {
            "gate": (self.mlp_width, width),
            "up": (self.mlp_width, width),
            "down": (width, self.mlp_width),
        }

    def weights(self) -> dict[tuple[str, int | None], tuple[int, ...]]:
        """The shape of every weight, by role and layer."""
        layers = [None, *range(self.layers)]
        return {(role, layer): shape for layer in layers for role, shape in self.shapes(layer).items()}
