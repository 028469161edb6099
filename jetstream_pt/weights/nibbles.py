"""Four-bit weights in our files: uint8, two neighbours on the last axis to a byte, the first in its low half."""

import numpy as np

from jetstream_pt.weights.tensors import Stored


def pack(values: np.ndarray) -> np.ndarray:
    return ((values[..., 0::2] & 15) | (values[..., 1::2] << 4)).view(np.uint8)


def unpacked(tensor: Stored) -> Stored:
    """As int8, one value a byte, which is how jetstream-pytorch stores them."""
    shape = (*tensor.shape[:-1], 2 * tensor.shape[-1])

    def read() -> np.ndarray:
        pairs, values = tensor.read().view(np.int8), np.empty(shape, np.int8)
        np.right_shift(pairs << 4, 4, out=values[..., 0::2])  # A signed shift restores the sign.
        np.right_shift(pairs, 4, out=values[..., 1::2])
        return values

    return Stored(shape, "int8", read, tensor.sample)
