"""One of the caller's tensors, whichever library holds it."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from .._errors import BadTensorError, WeightSyncError, error_of, quote
from .change import Change
from .region import Region

DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
"""The daemon's name for each dtype, by the name that NumPy, ml_dtypes and torch share."""
LIBRARY_NAMES = {ours: theirs for theirs, ours in DTYPES.items()}
WIDE_FLOATS = ("F16", "BF16", "F32", "F64")
CHUNK_ELEMENTS = 1 << 20

Bits = Any
"""Signed integers as wide as a dtype: a NumPy array in host memory, and a torch tensor on a device."""


@cache
def bits_of(dtype: str) -> int:
    return 8 if dtype == "BOOL" else int(dtype.split("_")[0].lstrip("BCFIU"))


def width_of(dtype: str) -> int:
    return bits_of(dtype) // 8


def is_float(dtype: str) -> bool:
    return dtype.startswith(("F", "BF"))


class Slot:
    """Places in it count its elements in row-major order. Only `read` and `write` use its device."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    memory: Hashable
    """Equal for tensors that are tied."""
    device: Hashable = None
    """None for host memory."""
    region: Region | None = None
    """The elements that this rank has, if not all."""
    is_flat = False
    """Whether it lies in one piece of host memory, so that threads can write its parts side by side."""

    @property
    def local(self) -> "Slot":
        """The elements of `region`, side by side."""
        return self

    def converts(self, dtype: str) -> bool:
        """Whether it can be read as that dtype, and written from it."""
        raise NotImplementedError

    def holds_bits(self, dtype: str) -> bool:
        """Whether it does so without a cast."""
        return dtype == self.dtype

    def read(self, dtype: str, start: int, stop: int) -> Bits:
        """Flat and contiguous. It may be the tensor's own memory."""
        raise NotImplementedError

    def check(self, changes: Sequence[Change]) -> None:
        """Raises if they cannot be written."""
        raise NotImplementedError

    def write(self, changes: Sequence[Change]) -> None:
        raise NotImplementedError


def window(tensor: Any, start: int, stop: int) -> tuple[Any, slice]:
    """A small view of a tensor with any strides that has a range of its elements, and where in the view that is."""
    while tensor.ndim > 1:
        row = math.prod(tensor.shape[1:])
        low, high = start // row, -(-stop // row)
        start, stop = start - low * row, stop - low * row
        if high - low > 1:
            return tensor[low:high], slice(start, stop)
        tensor = tensor[low]
    return tensor.reshape(-1)[start:stop], slice(None)


def read_range(tensor: Any, start: int, stop: int) -> Any:
    view, span = window(tensor, start, stop)
    return view.reshape(-1)[span]


def write_range(bits: Bits, is_contiguous: bool, start: int, stop: int, where: Any, values: Bits) -> None:
    """`where` is a slice or indices, which count from `start`."""
    if is_contiguous:
        bits.reshape(-1)[start:stop][where] = values
        return
    view, span = window(bits, start, stop)
    flat = view.reshape(-1)
    flat[span][where] = values
    view[...] = flat.reshape(view.shape)


def is_dtensor(value: object) -> bool:
    return hasattr(value, "_local_tensor") and hasattr(value, "placements")


def shard_of(value: Any) -> Any:
    """What this rank has of it."""
    return getattr(value, "_local_tensor", value)


def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 not in shape and any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True))


def not_writable(name: str) -> BadTensorError:
    return BadTensorError(f"Tensor {quote(name)} cannot be written in place. Give a copy of it.")


def overflow_at(largest: float, epsilon: float) -> float:
    """The least magnitude that does not round to a float dtype's largest value, or below it."""
    return largest + 2.0 ** math.floor(math.log2(largest)) * epsilon / 2


def cannot_hold(name: str, dtype: str, value: float) -> WeightSyncError:
    message = f"Tensor {quote(name)} is {dtype} here, which cannot hold the model's value {value:g}."
    return error_of("lossy_write", f"{message} Give it a dtype with a wider range.")
