"""Files saved by `torch.save`, read without PyTorch and without running anything that they name."""

import collections
import dataclasses
import io
import math
import pickle
import struct
import zipfile
from typing import IO, Any

import numpy as np

from jetstream_pt.errors import ConfigError
from jetstream_pt.weights import files
from jetstream_pt.weights.tensors import Stored, refuse_lfs_pointer

MAX_PICKLE_BYTES = 64 << 20  # The pickle lists the tensors; their data lies beside it.

_STORAGES = {
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
}


@dataclasses.dataclass(frozen=True)
class _Storage:
    offset: int
    size: int
    dtype: str


def read_torch(path: str) -> dict[str, Stored]:
    """The tensors of a state dict. Only their index is read."""
    with files.reading(path) as file:
        start = file.read(8)
        refuse_lfs_pointer(path, start)
        if start.startswith(b"\x80"):
            raise ConfigError(f"{path} is a bare pickle, as PyTorch wrote before 1.6: save it again with a newer one")
        try:
            with zipfile.ZipFile(file) as archive:
                state = _WeightsUnpickler(path, file, archive).load()
        except ConfigError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ConfigError(f"{path} is truncated or is not a PyTorch checkpoint: {error}") from None
    for wrapper in ("model_state_dict", "state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict):
        raise ConfigError(f"{path} does not hold a state dict")
    return {str(name): value for name, value in state.items() if isinstance(value, Stored)}


class _WeightsUnpickler(pickle.Unpickler):
    def __init__(self, path: str, file: IO[bytes], archive: zipfile.ZipFile) -> None:
        self._path, self._file, self._archive = path, file, archive
        self._root = archive.namelist()[0].split("/")[0]
        index = archive.getinfo(f"{self._root}/data.pkl")
        if index.file_size > MAX_PICKLE_BYTES:
            raise ConfigError(f"{path} has a pickle of {index.file_size:,} bytes; the limit is {MAX_PICKLE_BYTES:,}")
        super().__init__(io.BytesIO(archive.read(index)))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, start, shape, strides, *rest: self._tensor(storage, start, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *rest: tensor
        raise ConfigError(f"{self._path} holds more than weights: it asks for {f'{module}.{name}'!r}, which is not run")

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, *_ = pid
        entry = self._archive.getinfo(f"{self._root}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED or dtype not in _STORAGES.values():
            raise ValueError(f"storage {key} is compressed or of an unknown type")
        # The data follows a local header of 30 bytes, a name and an extra field.
        self._file.seek(entry.header_offset + 26)
        offset = entry.header_offset + 30 + sum(struct.unpack("<HH", self._file.read(4)))
        return _Storage(offset, entry.file_size, dtype)

    def _tensor(self, storage: _Storage, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Stored:
        item = np.dtype(storage.dtype).itemsize
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if math.prod(shape) else 0
        if min(start, *shape, *strides, 0) < 0 or (start + span) * item > storage.size:
            raise ValueError("a tensor reaches outside its storage")
        flat = Stored.in_file(self._path, storage.offset + start * item, (span,), storage.dtype)
        steps = [step * item for step in strides]
        return flat.derive(tuple(shape), lambda data: np.ndarray(shape, data.dtype, data.view(np.uint8), 0, steps))
