"""Symmetric weight quantization on the host: real value = integer x scale."""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels.cpu import library

# Inputs that share a scale when activations are rounded to int8. Language models have a few channels a
# hundred times larger than the rest, and one scale per token would round the rest to nothing.
ACTIVATION_BLOCK = 32

# Where a 4-bit group's largest weight may land. Past -8 it is clipped, which buys finer steps for the others.
INT4_REACHES = (8.0, 6.5, 7.0, 7.25, 7.5, 7.75, 8.25, 8.5, 8.75, 9.0, 9.5, 10.5, 12.0)


@dataclass(frozen=True)
class Quantization:
    """`block` consecutive inputs of an output share a scale; None is one scale per output."""

    bits: Literal[4, 8]
    block: int | None = None
    activations: bool = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise ConfigError(f"weights can be quantized to 4 or 8 bits, not {self.bits}")
        if self.block is not None and (self.block < 32 or self.block % 32):
            raise ConfigError(f"a quantization block must be a multiple of 32, not {self.block}")

    def blocks(self, inputs: int) -> int:
        """Scales per output. The last block may be short."""
        return -(-inputs // self.block) if self.block else 1


def quantize(weights: np.ndarray, quantization: Quantization) -> tuple[np.ndarray, np.ndarray]:
    """float[outputs, inputs] as int8[outputs, inputs] and float32[outputs, blocks].

    Blockwise scales are exact in bfloat16, and 4-bit scales may be negative. A group that holds NaN or
    infinity gets a scale that is not finite, so the damage stays visible.
    """
    outputs, inputs = weights.shape
    values = np.empty((outputs, inputs), np.int8)
    scales = np.empty((outputs, quantization.blocks(inputs)), np.float32)
    native = library.best()
    step = max(1, (1 << 20) // inputs)  # Bounds the temporaries.
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        if native is None:
            with np.errstate(all="ignore"):
                values[rows], scales[rows] = quantize_rows(weights[rows], quantization)
            continue
        source = weights[rows]
        source = source.view(np.uint16) if source.dtype == ml_dtypes.bfloat16 else source.astype(np.float32, copy=False)
        arrays = [np.require(source, requirements=["C", "A"]), np.array(INT4_REACHES, np.float32)]
        native.run("quantize", [values[rows], scales[rows]], arrays, [quantization.bits, quantization.block or 0])
    return values, scales


def quantize_rows(weights: np.ndarray, quantization: Quantization) -> tuple[np.ndarray, np.ndarray]:
    """The definition of `quantize`, in NumPy."""
    outputs, inputs = weights.shape
    block = quantization.block or inputs
    groups = np.pad(weights.astype(np.float32), ((0, 0), (0, -inputs % block))).reshape(outputs, -1, block)
    top = 2 ** (quantization.bits - 1)

    def rounded(scale: np.ndarray) -> np.ndarray:
        inverse = np.where(np.abs(scale) > 1e-30, 1 / scale, np.float32(0))
        return np.clip(np.rint(groups * inverse), -top, top - 1)

    high, low = groups.max(-1, keepdims=True), groups.min(-1, keepdims=True)
    if quantization.bits == 8:
        scales = np.maximum(high, -low) / np.float32(127)
    else:
        extreme = np.where(high > -low, high, low)
        scales, best = extreme / np.float32(-8), np.zeros_like(extreme)
        for reach in INT4_REACHES:
            steps = rounded(extreme / np.float32(-reach))
            overlap = (steps * groups).sum(-1, keepdims=True)
            fit = overlap / (steps * steps).sum(-1, keepdims=True)  # The least-squares scale for these steps.
            better = fit * overlap > best
            scales, best = np.where(better, fit, scales), np.where(better, fit * overlap, best)
    if quantization.block:
        scales = scales.astype(ml_dtypes.bfloat16).astype(np.float32)
    return np.nan_to_num(rounded(scales)).astype(np.int8).reshape(outputs, -1)[:, :inputs], scales[..., 0]


def dequantize(values: np.ndarray, scales: np.ndarray, quantization: Quantization) -> np.ndarray:
    """The float32 weights that `quantize`'s result stands for."""
    inputs = values.shape[-1]
    return values * np.repeat(scales.astype(np.float32), quantization.block or inputs, -1)[..., :inputs]
