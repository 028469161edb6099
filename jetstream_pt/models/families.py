"""The model families, and how a Hugging Face `config.json` becomes a `ModelConfig`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jetstream_pt.models.config import LayerKind, ModelConfig
from jetstream_pt.models.fields import Fields
from jetstream_pt.models.rope import Rope

MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_EXPERTS = 4096
MAX_POSITIONS = 1 << 30

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class Family:
    """What sets a family apart from Llama."""

    sharding: str  # Its file in default_shardings.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # What transformers assumes where config.json is silent.
    settings: Callable[[Fields], dict[str, Any]] = lambda fields: {}  # ModelConfig fields.
    windowed: Callable[[Fields, int], bool] = lambda fields, layer: False  # Unless layer_types says.


def _attention_bias(fields: Fields) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), fields.flag("attention_bias"))


def _qwen3(fields: Fields) -> dict[str, Any]:
    return _attention_bias(fields) | {"qk_norm": True}


def _experts(fields: Fields, width: str) -> dict[str, Any]:
    experts = fields.count("num_experts" if fields.has("num_experts") else "num_local_experts", high=MAX_EXPERTS)
    return {
        "experts": experts,
        "active_experts": fields.count("num_experts_per_tok", high=experts),
        "expert_width": fields.count(width),
        "renormalize_experts": fields.flag("norm_topk_prob"),
    }


def _gemma(fields: Fields) -> dict[str, Any]:
    return _attention_bias(fields) | {"norm_offset": 1.0, "embedding_scale": fields.count("hidden_size") ** 0.5}


def _gemma2(fields: Fields) -> dict[str, Any]:
    caps = {"attention_cap": "attn_logit_softcapping", "logit_cap": "final_logit_softcapping"}
    settings = _gemma(fields) | {setting: fields.number(name) for setting, name in caps.items() if fields.has(name)}
    return settings | {"output_norms": True, "attention_scale": fields.number("query_pre_attn_scalar", 256) ** -0.5}


def _qwen_windowed(fields: Fields, layer: int) -> bool:
    return fields.flag("use_sliding_window") and layer >= fields.count("max_window_layers", 28, low=0)


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_GEMMA = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}

FAMILIES: dict[str, Family] = {
    "llama": Family("llama", {"max_position_embeddings": 2048}, _attention_bias),
    "mistral": Family("mistral", _MISTRAL | {"sliding_window": 4096}, windowed=lambda fields, layer: True),
    "mixtral": Family(
        "mixtral",
        _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2},
        lambda fields: _experts(fields, "intermediate_size") | {"renormalize_experts": True},
        lambda fields, layer: True,
    ),
    "qwen2": Family("qwen2", _QWEN, lambda fields: {"qkv_bias": True}, _qwen_windowed),
    "qwen3": Family("qwen3", _QWEN | {"head_dim": 128}, _qwen3, _qwen_windowed),
    "qwen3_moe": Family(
        "qwen3-moe",
        _QWEN,
        lambda fields: _qwen3(fields) | _experts(fields, "moe_intermediate_size"),
        lambda fields, layer: fields.flag("use_sliding_window"),
    ),
    "gemma": Family("gemma", _GEMMA, _gemma),
    "gemma2": Family(
        "gemma2",
        _GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _gemma2,
        lambda fields, layer: layer % 2 == 0,
    ),
    "gemma3_text": Family(
        "gemma3",
        _GEMMA2
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        lambda fields: _gemma2(fields) | {"qk_norm": True},
        lambda fields, layer: (layer + 1) % fields.count("sliding_window_pattern", 6) != 0,
    ),
}


def text_fields(fields: Fields) -> Fields:
    """The language model's part of a configuration: Gemma 3 nests it beside a vision tower, which is not served."""
    if fields.text("model_type") == "gemma3":
        return fields.section("text_config").with_defaults({"model_type": "gemma3_text"})
    return fields


def from_hugging_face(fields: Fields) -> ModelConfig:
    fields = text_fields(fields)
    name = fields.text("model_type")
    if name not in FAMILIES:
        raise fields.error(f"unknown architecture {name!r}; the native ones are {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    fields = fields.with_defaults(family.defaults)
    for feature in ("mlp_bias", "use_bidirectional_attention"):
        if fields.flag(feature):
            raise fields.error(f"{feature} is not supported")

    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads", high=MAX_HEADS)
    kv_heads, head_dim = fields.count("num_key_value_heads", heads), fields.count("head_dim", width // heads)
    if heads % kv_heads:
        raise fields.error(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2 or not head_dim:
        raise fields.error(f"rotary embeddings need an even head_dim, not {head_dim}")
    settings: dict[str, Any] = family.settings(fields) | {"activation": _activation(fields)}
    kinds = _layer_kinds(fields, family, "experts" in settings)
    # Enabling YaRN extends the context; model cards tell users to do so without raising max_position_embeddings.
    extended = [int(kind.rope.factor * kind.rope.original_positions) for kind in kinds if kind.rope.scaling == "yarn"]
    return ModelConfig(
        family=name,
        vocab_size=fields.count("vocab_size"),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=fields.count("intermediate_size"),
        max_positions=max([fields.count("max_position_embeddings", high=MAX_POSITIONS), *extended]),
        layer_kinds=kinds,
        tied_head=fields.flag("tie_word_embeddings"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        **settings,
    )


def _activation(fields: Fields) -> str:
    if fields.text("model_type").startswith("gemma"):
        # The first Gemma releases say "gelu" and mean its tanh approximation.
        name = fields.text("hidden_activation", fields.text("hidden_act", "gelu"))
        name = "gelu_pytorch_tanh" if name == "gelu" else name
    else:
        name = fields.text("hidden_act", "silu")
    if name not in _ACTIVATIONS:
        raise fields.error(f"activation {name!r} is not supported; the supported ones are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _layer_kinds(fields: Fields, family: Family, has_experts: bool) -> tuple[LayerKind, ...]:
    layers = fields.count("num_hidden_layers", high=MAX_LAYERS)
    types = fields.items("layer_types") or [
        "sliding_attention" if family.windowed(fields, layer) else "full_attention" for layer in range(layers)
    ]
    if len(types) != layers:
        raise fields.error(f"layer_types has {len(types)} entries for {layers} layers")
    kinds = []
    for layer, layer_type in enumerate(types):
        if layer_type not in ("sliding_attention", "full_attention"):
            raise fields.error(f"layer type {layer_type!r} is not supported")
        windowed = layer_type == "sliding_attention" and fields.has("sliding_window")
        sparse = layer not in fields.items("mlp_only_layers") and not (layer + 1) % fields.count(
            "decoder_sparse_step", 1
        )
        window = fields.count("sliding_window", high=MAX_POSITIONS) if windowed else None
        kinds.append(LayerKind(_rope(fields, layer_type), window, has_experts and sparse))
    return tuple(kinds)


def _rope(fields: Fields, layer_type: str) -> Rope:
    """Reads both spellings: `rope_theta` beside `rope_scaling`, and `rope_parameters`, whole or by layer type."""
    rope = fields.section("rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters")
    theta = fields.section("rope_parameters").number("rope_theta", fields.number("rope_theta", 10000.0))
    if layer_type == "sliding_attention" and fields.has("rope_local_base_freq"):
        rope, theta = fields.section("rope_parameters").section(layer_type), fields.number("rope_local_base_freq")
    elif rope.has(layer_type):
        rope = rope.section(layer_type)
    theta = rope.number("rope_theta", theta)
    if theta <= 1:
        raise fields.error(f"rope_theta must be above 1, not {theta}")
    if rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1.0)) != 1:
        raise fields.error("partial_rotary_factor other than 1 is not supported")

    scaling = rope.text("type" if rope.has("type") and not rope.has("rope_type") else "rope_type", "default")
    if scaling == "default" and rope.number("factor", 1) != 1:
        raise rope.error("a factor needs a rope_type of linear, llama3 or yarn")
    if scaling == "default":
        return Rope(theta)
    if scaling == "linear":
        return Rope(theta, "linear", rope.number("factor"))
    positions = fields.count("max_position_embeddings", high=MAX_POSITIONS)
    original = rope.count("original_max_position_embeddings", positions, high=MAX_POSITIONS)
    if scaling == "llama3":
        slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if fast <= slow:
            raise rope.error(f"high_freq_factor ({fast}) must be above low_freq_factor ({slow})")
        return Rope(theta, "llama3", rope.number("factor"), original, slow, fast)
    if scaling == "yarn":
        factor = rope.number("factor", positions / original)
        growth = 0.1 * math.log(max(factor, 1))
        amplitude = 1 + growth
        if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            amplitude = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
        slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
        amplitude = rope.number("attention_factor", amplitude)
        return Rope(theta, "yarn", factor, original, slow, fast, rope.flag("truncate", True), amplitude)
    raise rope.error(f"rope type {scaling!r} is not supported; the supported ones are default, linear, llama3, yarn")
