"""The quantization settings of `create_pytorch_engine`, where jetstream-pytorch's scripts import them from."""

from collections.abc import Sequence
from dataclasses import dataclass

__all__ = ["QuantizationConfig"]


@dataclass
class QuantizationConfig:
    """Another spelling of the `--quantize_*` flags."""

    enable_weight_quantization: bool = False
    num_bits_weight: int = 8
    is_blockwise_weight: bool = False
    block_size_weight: int = 128
    is_symmetric_weight: bool = True
    enable_activation_quantization: bool = False
    enable_kv_quantization: bool = False
    exclude_layers: Sequence[str] | None = None
