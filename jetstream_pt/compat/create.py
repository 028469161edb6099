"""From the arguments of jetstream-pytorch's `create_pytorch_engine` to our settings."""

from collections.abc import Sequence
from typing import Any

import jax

from jetstream_pt.cli import upstream
from jetstream_pt.compat.engine import PyTorchEngine
from jetstream_pt.config import EngineConfig
from jetstream_pt.environment import QuantizationConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.models.catalog import ARCHITECTURES

# What upstream's signature has for the arguments that we have no use for. Only other values get a notice.
_UNUSED_DEFAULTS = {"starting_position": 512, "ring_buffer": True}


def create_pytorch_engine(
    devices: Sequence[Any] | None,
    tokenizer_path: str | None,
    ckpt_path: str | None = None,
    samples_per_slot: int = 1,
    bf16_enable: bool = False,
    param_size: str = "7b",
    context_length: int = 1024,
    batch_size: int = 1,
    max_decode_length: int = 4096,
    model_name: str = "llama-2",
    quant_config: QuantizationConfig | None = None,
    max_cache_length: int = 1024,
    sharding_config: str | None = None,
    shard_on_batch: bool = False,
    ragged_mha: bool = False,
    starting_position: int = 512,
    temperature: float | None = None,
    sampling_algorithm: str = "greedy",
    nucleus_topp: float | None = None,
    topk: int | None = None,
    **flags: Any,
) -> PyTorchEngine:
    """Loads and compiles a model. `flags` are upstream's later keywords, or those of `LLM`, such as `model_id`."""
    if model_name not in ARCHITECTURES:
        raise NotImplementedError(f"model_name must be one of {', '.join(ARCHITECTURES)}, not {model_name!r}")
    if samples_per_slot != 1:
        raise ConfigError(f"samples_per_slot must be 1, not {samples_per_slot!r}")
    values = {
        "model_name": model_name,
        "size": param_size,
        "checkpoint_path": ckpt_path or "",
        "tokenizer_path": tokenizer_path or "",
        "bf16_enable": bf16_enable,
        "context_length": context_length,
        "batch_size": batch_size,
        "max_cache_length": max_cache_length,
        "sharding_config": sharding_config or "",
        "shard_on_batch": shard_on_batch,
        "sampling_algorithm": sampling_algorithm,
        "temperature": temperature,
        "nucleus_topp": nucleus_topp,
        "topk": topk,
        **_quantize_flags(quant_config or QuantizationConfig()),
    }
    if flags.get("model_id") and param_size == "7b":
        del values["size"]  # The default is no request, so it needs no notice.
    old = {}
    for name, value in (flags | {"ragged_mha": ragged_mha, "starting_position": starting_position}).items():
        if name not in upstream.FLAGS:
            values[f"internal_{name}" if name.startswith("jax_") else name] = value
        elif value != _UNUSED_DEFAULTS.get(name, False):
            old[name] = value
    upstream.translate(old, values)
    return PyTorchEngine(EngineConfig.from_flags(values), list(devices or jax.devices()), max_decode_length)


def _quantize_flags(config: QuantizationConfig) -> dict[str, Any]:
    if config.num_bits_weight not in (4, 8):
        raise ConfigError(f"num_bits_weight must be 4 or 8, not {config.num_bits_weight!r}")
    if not config.is_symmetric_weight:
        raise ConfigError("is_symmetric_weight must be true: weights are quantized without a zero point")
    return {
        "quantize_weights": config.enable_weight_quantization,
        "quantize_type": f"int{config.num_bits_weight}_{'blockwise' if config.is_blockwise_weight else 'per_channel'}",
        "quantize_block_size": config.block_size_weight,
        "quantize_activation": config.enable_activation_quantization,
        "quantize_kv_cache": config.enable_kv_quantization,
        "quantize_exclude_layers": config.exclude_layers or (),
    }
