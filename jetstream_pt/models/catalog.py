"""Architectures known by name, so that they can be planned or filled with random weights without any download."""

from typing import Any

from jetstream_pt.errors import ConfigError
from jetstream_pt.models.fields import Fields

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")


def _sized(base: dict[str, Any], *sizes: int, **more: Any) -> dict[str, Any]:
    return base | dict(zip(_SIZES, sizes, strict=True)) | more


def _long_context(factor: float) -> dict[str, Any]:
    scaling = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    return {"max_position_embeddings": 131072, "rope_scaling": scaling | {"rope_type": "llama3", "factor": factor}}


_LLAMA2 = {
    "model_type": "llama",
    "vocab_size": 32000,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "eos_token_id": 2,
}
_LLAMA3 = _LLAMA2 | {
    "vocab_size": 128256,
    "rope_theta": 5e5,
    "max_position_embeddings": 8192,
    "eos_token_id": [128001, 128009],
}
_GEMMA = {"model_type": "gemma", "vocab_size": 256000, "eos_token_id": 1}
_MIXTRAL = _LLAMA2 | {"model_type": "mixtral", "max_position_embeddings": 32768}
_8B, _70B = (4096, 32, 32, 8, 14336), (8192, 80, 64, 8, 28672)

# In the form of config.json, by --model_name and --size.
ARCHITECTURES: dict[str, dict[str, dict[str, Any]]] = {
    "llama-2": {
        "tiny": _sized(_LLAMA2, 128, 3, 8, 8, 352),
        "7b": _sized(_LLAMA2, 4096, 32, 32, 32, 11008),
        "13b": _sized(_LLAMA2, 5120, 40, 40, 40, 13824),
        "70b": _sized(_LLAMA2, *_70B),
    },
    "llama-3": {"8b": _sized(_LLAMA3, *_8B), "70b": _sized(_LLAMA3, *_70B)},
    "llama-3.1": {"8b": _sized(_LLAMA3, *_8B, **_long_context(8))},
    "llama-3.2": {"1b": _sized(_LLAMA3, 2048, 16, 32, 8, 8192, tie_word_embeddings=True, **_long_context(32))},
    "llama-3.3": {"70b": _sized(_LLAMA3, *_70B, **_long_context(8))},
    "gemma": {"2b": _sized(_GEMMA, 2048, 18, 8, 1, 16384), "7b": _sized(_GEMMA, 3072, 28, 16, 16, 24576)},
    "mixtral": {"8x7b": _sized(_MIXTRAL, *_8B)},
}

HUB_IDS: dict[str, tuple[str, str]] = {
    **{
        f"meta-llama/Llama-2-{size}{chat}-hf": ("llama-2", size)
        for size in ("7b", "13b", "70b")
        for chat in ("", "-chat")
    },
    **{
        f"meta-llama/{stem}-{size.upper()}{tuned}": (name, size)
        for stem, name, size in (
            ("Meta-Llama-3", "llama-3", "8b"),
            ("Meta-Llama-3", "llama-3", "70b"),
            ("Llama-3.1", "llama-3.1", "8b"),
            ("Llama-3.2", "llama-3.2", "1b"),
            ("Llama-3.3", "llama-3.3", "70b"),
        )
        for tuned in ("", "-Instruct")
    },
    "deepseek-ai/DeepSeek-R1-Distill-Llama-8B": ("llama-3.1", "8b"),
    "deepseek-ai/DeepSeek-R1-Distill-Llama-70B": ("llama-3.3", "70b"),
    **{f"google/gemma-{size}{tuned}": ("gemma", size) for size in ("2b", "7b") for tuned in ("", "-it")},
    "mistralai/Mixtral-8x7B-v0.1": ("mixtral", "8x7b"),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": ("mixtral", "8x7b"),
}


def built_in(name: str, size: str) -> tuple[str, Fields]:
    """The full name and the configuration of a built-in architecture."""
    if name not in ARCHITECTURES:
        raise ConfigError(f"--model_name must be one of {', '.join(ARCHITECTURES)}, not {name!r}; or use --model_id")
    sizes = ARCHITECTURES[name]
    size = "8x7b" if name == "mixtral" else size.lower()
    if size not in sizes:
        raise ConfigError(f"--size for {name} must be one of {', '.join(sizes)}, not {size!r}")
    return f"{name}-{size}", Fields(sizes[size], f"{name} {size}")


def from_meta_params(params: Fields) -> Fields:
    """Meta's `params.json` in the form of config.json."""
    width, heads = params.count("dim"), params.count("n_heads")
    multiple = params.count("multiple_of", 256)
    mlp_width = int(8 * width // 3 * params.number("ffn_dim_multiplier", 1.0))
    theta = params.number("rope_theta", 1e4)
    values = _sized(
        _LLAMA3 if theta == _LLAMA3["rope_theta"] else _LLAMA2,
        width,
        params.count("n_layers"),
        heads,
        params.count("n_kv_heads", heads),
        -(-mlp_width // multiple) * multiple,
        rope_theta=theta,
        rms_norm_eps=params.number("norm_eps", 1e-5),
    )
    # Llama 2 leaves the vocabulary to its tokenizer, and writes -1.
    if params.count("vocab_size", -1, low=-1) > 0:
        values["vocab_size"] = params.count("vocab_size")
    if params.flag("use_scaled_rope"):
        # The file does not record the factor: it is 32 in the 1B and 3B models of Llama 3.2, and 8 in the rest.
        values |= _long_context(params.number("rope_scaling_factor", 32 if width < 4096 else 8))
    return Fields(values, params.where)
