"""One of the caller's tensors, whichever library holds it."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ._errors import WeightSyncError, error_of, quote

Array = NDArray[Any]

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


@cache
def bits_of(dtype: str) -> int:
    return 8 if dtype == "BOOL" else int(dtype.split("_")[0].lstrip("BCFIU"))


def is_float(dtype: str) -> bool:
    return dtype.startswith(("F", "BF"))


@dataclass(frozen=True)
class Change:
    """New values for a tensor: all of it, in its shape, or the elements at row-major `indices`."""

    dtype: str
    bits: Array
    """Signed integers as wide as `dtype`, so that nothing on the way can alter a NaN."""
    indices: Array | None = None


class Slot(Protocol):
    dtype: str
    shape: tuple[int, ...]
    memory: Hashable
    """Equal for tensors that are tied."""
    device: Hashable

    def converts(self, dtype: str) -> bool:
        """Whether it can be read as that dtype, and written from it."""

    def chunks(self, dtype: str) -> Iterator[Array]:
        """Its values as `dtype`: row-major, little-endian, contiguous and in host memory."""

    def stage(self, change: Change) -> Callable[[], None]:
        """Does all that can fail, and returns what writes the change."""


def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 not in shape and any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=1024)
def sample_places(size: int) -> Array:
    """Spread by the golden ratio, so that they fall into no one column."""
    return np.unique((np.arange(1, 9) * 0.6180339887 % 1 * size).astype(np.int64))


def overflow_at(largest: float, epsilon: float) -> float:
    """The least magnitude that does not round to a float dtype's largest value, or below it."""
    return largest + 2.0 ** math.floor(math.log2(largest)) * epsilon / 2


def cannot_hold(name: str, dtype: str, value: float) -> WeightSyncError:
    message = f"Tensor {quote(name)} is {dtype} here, which cannot hold the model's value {value:g}."
    return error_of("lossy_write", f"{message} Give it a dtype with a wider range.")
