"""Finds the compiled kernels for this processor, and calls them from JAX or on NumPy arrays."""

import ctypes
import functools
import importlib.util
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

# The builds of setup.py, fastest first.
INSTRUCTION_SETS = ("avx512bf16", "avx512vnni", "avx512", "avx2", "dotprod", "portable")

# In the order of Type in call.h. bfloat16 is carried as uint16.
TYPES = tuple(map(np.dtype, (np.float32, np.uint16, np.int8, np.int32, np.uint32, np.int16)))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 5),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("inputs", ctypes.POINTER(_Tensor)),
        ("num_inputs", ctypes.c_int64),
        ("outputs", ctypes.POINTER(_Tensor)),
        ("num_outputs", ctypes.c_int64),
        ("numbers", ctypes.POINTER(ctypes.c_double)),
        ("num_numbers", ctypes.c_int64),
    )


class Library:
    """The kernels built for one instruction set. Each one's arguments are listed above its JPT_KERNEL."""

    def __init__(self, instruction_set: str, library: ctypes.CDLL) -> None:
        self.instruction_set, self._library = instruction_set, library
        self._target = f"jetstream_pt_{instruction_set}"
        library.jpt_run.restype = ctypes.c_char_p
        jax.ffi.register_ffi_target(self._target, jax.ffi.pycapsule(library.jpt_xla_handler), platform="cpu")
        self.set_threads(usable_cores())

    def set_threads(self, count: int) -> None:
        """Sizes the pool, which every engine in the process shares."""
        self._library.jpt_set_threads(count)

    def call(
        self,
        kernel: str,
        results: Sequence[jax.ShapeDtypeStruct],
        inputs: Sequence[Any],
        numbers: Sequence[float] = (),
        aliases: Mapping[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        """A kernel as a JAX operation. `aliases` maps an input to the result that updates it in place."""
        function = jax.ffi.ffi_call(
            self._target, results, input_output_aliases=dict(aliases or {}), vmap_method="sequential"
        )
        return function(*inputs, kernel=kernel, numbers=np.array([*numbers] or [0], np.float64))

    def run(
        self, kernel: str, outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray], numbers: Sequence[float] = ()
    ) -> None:
        """Runs a kernel now, on C-contiguous arrays."""
        settings = (ctypes.c_double * len(numbers))(*numbers)
        call = _Call(_tensors(inputs), len(inputs), _tensors(outputs), len(outputs), settings, len(numbers))
        if error := self._library.jpt_run(kernel.encode(), ctypes.c_size_t(len(kernel)), ctypes.byref(call)):
            raise ValueError(error.decode())


def _tensors(arrays: Sequence[np.ndarray]) -> Any:
    if not all(array.flags.c_contiguous and array.flags.aligned for array in arrays):
        raise ValueError("the kernels take only contiguous, aligned arrays")
    tensors = [_Tensor(array.ctypes.data, TYPES.index(array.dtype), array.ndim, array.shape) for array in arrays]
    return (_Tensor * len(tensors))(*tensors)


@functools.cache
def load(instruction_set: str) -> Library | None:
    """None if it was not built, or if this processor cannot run it."""
    portable = _open("portable")
    if portable is None:
        return None
    portable.jpt_supports.restype = ctypes.c_bool
    library = _open(instruction_set) if portable.jpt_supports(instruction_set.encode()) else None
    return Library(instruction_set, library) if library else None


def best() -> Library | None:
    return next(filter(None, map(load, INSTRUCTION_SETS)), None)


def _open(instruction_set: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._{instruction_set}")
    return ctypes.CDLL(spec.origin) if spec else None


def usable_cores(system: Path = Path("/sys")) -> int:
    """Physical cores that this process may run on, within its container's CPU quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)

    def read(path: str) -> list[str]:
        try:
            return (system / path).read_text().split()
        except OSError:
            return []

    # Two threads of one core share its vector units, and one's spinning slows the other.
    cores = len({(*read(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), cpu)[0] for cpu in cpus})
    quota = read("fs/cgroup/cpu.max") or read("fs/cgroup/cpu/cpu.cfs_quota_us") + read(
        "fs/cgroup/cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2 and quota[0].isdigit():
        return min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores
