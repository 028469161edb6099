"""The names that checkpoints, sharding files and flags give to each weight."""

import difflib
import re
from collections.abc import Collection

from jetstream_pt.models import ModelConfig

Key = tuple[str, int | None]  # A role of `ModelConfig.shapes`, and its layer.

# Meta's name, Gemma's, then Hugging Face's; where they agree the name is given once. Rope pairs are interleaved in
# the rows of a tensor with Meta's name, and half a head apart otherwise.
_MODULES = {
    "embedding": ("tok_embeddings", "embedder", "embed_tokens"),
    "final_norm": ("norm",),
    "head": ("output", "output", "lm_head"),
}
_LAYER_MODULES = {
    "q": ("attention.wq", "self_attn.wq", "self_attn.q_proj"),
    "k": ("attention.wk", "self_attn.wk", "self_attn.k_proj"),
    "v": ("attention.wv", "self_attn.wv", "self_attn.v_proj"),
    "o": ("attention.wo", "self_attn.o_proj"),
    "gate": ("feed_forward.w1", "mlp.gate_proj"),
    "up": ("feed_forward.w3", "mlp.up_proj"),
    "down": ("feed_forward.w2", "mlp.down_proj"),
    "router": ("block_sparse_moe.gate", "mlp.gate"),
    "attention_norm": ("attention_norm", "input_layernorm"),
    "mlp_norm": ("ffn_norm", "post_attention_layernorm"),
    "q_norm": ("self_attn.q_norm",),
    "k_norm": ("self_attn.k_norm",),
}
_OUTPUT_NORM_MODULES = {
    "attention_output_norm": ("post_attention_layernorm",),
    "mlp_norm": ("ffn_norm", "pre_feedforward_layernorm"),
    "mlp_output_norm": ("post_feedforward_layernorm",),
}
_EXPERTS = {"expert_gate": ("w1", "gate_proj"), "expert_up": ("w3", "up_proj"), "expert_down": ("w2", "down_proj")}
_WRAPPERS = re.compile(r"^(?:model\.|language_model\.)+")
_LAYER = re.compile(r"^layers\.([0-9]{1,9})\.")

SCALE_SUFFIX = "_scaler"


def plain(name: str) -> str:
    """`name` without the prefixes of the modules that wrap the decoder."""
    return _WRAPPERS.sub("", name)


def wildcard(name: str) -> tuple[str, int | None]:
    """`name` with a star for its layer number, and that number."""
    match = _LAYER.match(name)
    return (f"layers.*.{name[match.end() :]}", int(match[1])) if match else (name, None)


def nearest(name: str, known: Collection[str]) -> str:
    if f"{name}.weight" in known:
        return f"{name}.weight"
    return difflib.get_close_matches(name[:200], known, n=1, cutoff=0)[0]


def of_expert(role: str, layer: int, expert: int | str) -> tuple[str, ...]:
    """The names of one expert's matrix in checkpoints that store experts apart."""
    short, long = _EXPERTS[role]
    return (
        f"layers.{layer}.block_sparse_moe.experts.{expert}.{short}.weight",
        f"layers.{layer}.mlp.experts.{expert}.{long}.weight",
    )


class Names:
    """Any naming scheme may be used with any family."""

    def __init__(self, config: ModelConfig) -> None:
        modules = _LAYER_MODULES | (_OUTPUT_NORM_MODULES if config.output_norms else {})
        self._patterns = {role: [f"{name}.weight" for name in names] for role, names in _MODULES.items()}
        self._patterns |= {role: [f"layers.*.{name}.weight" for name in names] for role, names in modules.items()}
        for role in ("q", "k", "v", "o", "gate", "up", "down"):
            self._patterns[f"{role}_bias"] = [f"layers.*.{name}.bias" for name in modules[role]]
        for role, (short, long) in _EXPERTS.items():
            self._patterns[role] = [f"layers.*.block_sparse_moe.cond_ffn.{short}", f"layers.*.mlp.experts.{long}"]
        self.roles = {pattern: role for role, patterns in self._patterns.items() for pattern in patterns}
        self._scheme = 0 if config.family in ("llama", "mistral", "mixtral") else 1

    def all(self, key: Key) -> list[str]:
        role, layer = key
        return [pattern if layer is None else pattern.replace("*", str(layer)) for pattern in self._patterns[role]]

    def native(self, key: Key) -> str:
        """The name in converted checkpoints and in the default sharding files."""
        return self.all(key)[min(self._scheme, len(self._patterns[key[0]]) - 1)]


def is_interleaved(name: str) -> bool:
    return ".attention.wq." in name or ".attention.wk." in name
