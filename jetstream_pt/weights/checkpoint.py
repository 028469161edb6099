"""A checkpoint's tensors by role, in one layout whatever the format: [out, in], rope pairs half a head apart."""

import functools
import logging
import zlib
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels import Quantization
from jetstream_pt.models import ModelConfig
from jetstream_pt.weights import formats, names
from jetstream_pt.weights.names import Key, Names
from jetstream_pt.weights.precision import Weight
from jetstream_pt.weights.tensors import Stored

logger = logging.getLogger(__name__)

# By type, the bits of infinity; a larger magnitude is NaN.
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000, "float64": 0x7FF << 52}
_FOREIGN = {"qweight": "AWQ or GPTQ", "weight_scale_inv": "FP8", "weight_packed": "compressed-tensors"}


class Tensors(Protocol):
    def name(self, key: Key) -> str: ...

    def vector(self, key: Key) -> np.ndarray:
        """In float32."""

    def matrices(self, key: Key) -> Iterator[Weight]:
        """One matrix, or one for each expert."""

    def column_scale(self) -> np.ndarray | None:
        """What multiplies each column of the embedding, if it was quantized that way."""


class Checkpoint:
    """Checks every name, shape and type at once, so that a bad file fails before any of it is loaded."""

    def __init__(self, tensors: Mapping[str, Stored], model: ModelConfig, where: str) -> None:
        self._model, self._where, self._shapes = model, where, model.weights()
        for name in tensors:
            if method := _FOREIGN.get(name.rpartition(".")[2]):
                raise self._unsupported(name, method)
        self._tensors = formats.unfuse(tensors, model)
        aliases = Names(model)
        self._names = {key: self._find(key, aliases) for key in self._shapes}
        for key in self._shapes:
            self._check(key)
        self._check_leftovers(aliases)

    def name(self, key: Key) -> str:
        return self._names[key]

    def dtype(self, key: Key) -> str:
        return self._tensors[self._names[key]].dtype

    def vector(self, key: Key) -> np.ndarray:
        return self._half_split(key, self._read(self._names[key]).astype(np.float32))

    def matrices(self, key: Key) -> Iterator[Weight]:
        name, (outputs, inputs) = self._names[key], self._shapes[key][-2:]
        values, block = self._read(name), self._block(key)
        if values.dtype != np.int8:
            for matrix in values.reshape(-1, outputs, inputs):
                yield Weight(self._half_split(key, matrix))
            return
        scales = np.ones(outputs, np.float32) if self._by_column(key) else self._read(name + names.SCALE_SUFFIX)
        if block:
            scales = scales.reshape(-1, *scales.shape[-2:]).swapaxes(1, 2)
            values = values.reshape(len(scales), -1, outputs).swapaxes(1, 2)[..., :inputs]
        else:
            values, scales = values.reshape(-1, outputs, inputs), scales.reshape(-1, outputs, 1)
        for matrix, scale in zip(values, scales.astype(np.float32), strict=True):
            yield Weight(np.ascontiguousarray(self._half_split(key, matrix)), self._half_split(key, scale), block)

    def column_scale(self) -> np.ndarray | None:
        key = ("embedding", None)
        return self._read(self._names[key] + names.SCALE_SUFFIX).astype(np.float32) if self._by_column(key) else None

    def _find(self, key: Key, aliases: Names) -> str:
        candidates = aliases.all(key)
        for name in candidates:
            if name in self._tensors:
                return name
        # Meta's format stores the head of a tied model again; Hugging Face's may keep only that copy.
        if key[0] == "embedding" and self._model.tied_head and "lm_head.weight" in self._tensors:
            return "lm_head.weight"
        likeliest = candidates[-1] if "embed_tokens.weight" in self._tensors else aliases.native(key)
        raise ConfigError(f"{self._where} lacks tensor {likeliest}")

    def _block(self, key: Key) -> int | None:
        """Blockwise matrices are stored as [input blocks, block, outputs]."""
        tensor = self._tensors[self._names[key]]
        return tensor.shape[-2] if tensor.dtype == "int8" and len(tensor.shape) == len(self._shapes[key]) + 1 else None

    def _by_column(self, key: Key) -> bool:
        scale = self._tensors.get(self._names[key] + names.SCALE_SUFFIX)
        quantized = key[0] == "embedding" and self.dtype(key) == "int8"
        return quantized and scale is not None and scale.shape == (self._model.width,)

    def _check(self, key: Key) -> None:
        name, shape = self._names[key], self._shapes[key]
        if self.dtype(key) != "int8" or len(shape) == 1:
            self._expect(name, shape)
        elif block := self._block(key):
            if block % 32:
                raise ConfigError(f"{self._where}: tensor {name} has blocks of {block}, which is not a multiple of 32")
            blocks = -(-shape[-1] // block)
            self._expect(name, (*shape[:-2], blocks, block, shape[-2]), integers=True)
            self._expect(name + names.SCALE_SUFFIX, (*shape[:-2], blocks, shape[-2]))
        else:
            self._expect(name, shape, integers=True)
            self._expect(name + names.SCALE_SUFFIX, shape[:-1], (*shape[:-1], 1), shape[1:] * self._by_column(key))

    def _expect(self, name: str, *shapes: tuple[int, ...], integers: bool = False) -> None:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ConfigError(f"{self._where} lacks tensor {name}")
        if tensor.dtype.startswith("float8"):
            raise self._unsupported(name, "FP8")
        if not integers and tensor.dtype not in _INFINITY:
            raise ConfigError(f"{self._where}: tensor {name} has type {tensor.dtype}, which is not supported")
        if not tensor.shape or tensor.shape not in shapes:
            raise ConfigError(
                f"{self._where}: tensor {name} has shape {list(tensor.shape)}, but the model needs {list(shapes[0])}; "
                "is --size or config.json that of another model?"
            )

    def _check_leftovers(self, aliases: Names) -> None:
        """Extra tensors are ignored, except those that show the architecture to be another one."""
        for name in self._tensors:
            pattern, layer = names.wildcard(name)
            if layer is not None and pattern in aliases.roles and (aliases.roles[pattern], layer) not in self._shapes:
                logger.warning(
                    "%s holds %s, which this architecture has no use for; is it the right one?", self._where, name
                )
                return

    def _unsupported(self, name: str, method: str) -> ConfigError:
        return ConfigError(
            f"{self._where}: tensor {name} is quantized with {method}, which is not supported; "
            "use the unquantized model with --quantize_weights"
        )

    def _read(self, name: str) -> np.ndarray:
        array = self._tensors[name].read()
        if array.dtype != np.int8 and not _is_finite(array):
            raise ConfigError(f"{self._where}: tensor {name} holds NaN or infinity")
        return array

    def _half_split(self, key: Key, array: np.ndarray) -> np.ndarray:
        if not names.is_interleaved(self._names[key]):
            return array
        return array.reshape(-1, self._model.head_dim // 2, 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def _is_finite(array: np.ndarray) -> bool:
    """Two integer maxima need no temporary, and are many times quicker than `isfinite` on 16-bit floats."""
    size, infinity = array.itemsize, _INFINITY[array.dtype.name]
    sign = 1 << (8 * size - 1)
    return int(array.view(f"i{size}").max()) < infinity and int(array.view(f"u{size}").max()) < sign + infinity


class RandomWeights:
    """Seeded weights that every format holds exactly, so that even a large model needs no time to quantize."""

    _SPREAD = 4.32  # Standard deviation of the integers from -7 to 7.

    def __init__(self, model: ModelConfig) -> None:
        self._model, self._shapes, self._names = model, model.weights(), Names(model)

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        # A prime length keeps the rows of a matrix from repeating.
        return np.random.default_rng(0).integers(-7, 8, 1_000_003, np.int8)

    def name(self, key: Key) -> str:
        return self._names.native(key)

    def vector(self, key: Key) -> np.ndarray:
        return np.full(self._shapes[key], 0 if key[0].endswith("_bias") else 1 - self._model.norm_offset, np.float32)

    def matrices(self, key: Key) -> Iterator[Weight]:
        *experts, outputs, inputs = self._shapes[key]
        scale = 2.0 ** round(np.log2(inputs**-0.5 / self._SPREAD))
        for expert in range(experts[0] if experts else 1):
            noise = np.roll(self._noise, zlib.crc32(f"{key} {expert}".encode()))
            yield Weight(np.resize(noise, (outputs, inputs)), np.full((outputs, 1), scale, np.float32))

    def column_scale(self) -> None:
        return None


def convert_weight(tensors: Tensors, key: Key, weight: Weight, quantization: Quantization | None) -> Weight:
    """One of `tensors.matrices(key)` in the given format."""
    weight = weight.in_format(tensors.name(key), quantization)
    if key[0] == "embedding" and quantization is None and (columns := tensors.column_scale()) is not None:
        np.multiply(weight.values, columns, out=weight.values)
    return weight
