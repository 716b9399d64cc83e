"""NumPy arrays. NumPy has no bf16 or 8-bit floats: those of ml_dtypes work, and so do unsigned integers as bits."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from ._errors import BadTensorError, quote
from ._slot import (
    CHUNK_ELEMENTS,
    DTYPES,
    LIBRARY_NAMES,
    WIDE_FLOATS,
    Array,
    Change,
    bits_of,
    cannot_hold,
    overlaps_itself,
)


def _is_foreign(dtype: str) -> bool:
    return dtype == "BF16" or dtype.startswith("F8")


def to_numpy(change: Change) -> Array:
    """BF16 is widened to float32, which is exact. 8-bit floats stay bits."""
    if change.dtype == "BF16":
        wide: Array = change.bits.astype(np.int32)
        wide <<= 16
        return wide.view(np.float32)
    return change.bits.view("uint8" if _is_foreign(change.dtype) else LIBRARY_NAMES[change.dtype])


def _cast(values: Array, dtype: str) -> Array:
    """Rounds to nearest even, as the daemon and torch do."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "BF16":
            return values.astype(LIBRARY_NAMES[dtype])
        floats = values.astype(np.float32, copy=False)
    words = floats.view(np.uint32)
    rounded: Array = ((words + 0x7FFF + ((words >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded


class NumpySlot:
    def __init__(self, name: str, array: Array) -> None:
        if array.dtype.name not in DTYPES:
            raise BadTensorError(f"Tensor {quote(name)} is {array.dtype}, which safetensors has no dtype for.")
        self._name = name
        self._array = array
        self.dtype = DTYPES[array.dtype.name]
        self.shape: tuple[int, ...] = array.shape
        self.device: Hashable = None
        place = array.ctypes.data if array.size else name
        self.memory: Hashable = (place, array.dtype, array.shape, array.strides)

    def converts(self, dtype: str) -> bool:
        return self._holds_bits(dtype) or (dtype in WIDE_FLOATS and self.dtype in WIDE_FLOATS)

    def chunks(self, dtype: str) -> Iterator[Array]:
        flat = self._array.reshape(-1)
        for start in range(0, flat.size, CHUNK_ELEMENTS):
            chunk = flat[start : start + CHUNK_ELEMENTS]
            if not chunk.dtype.isnative:
                chunk = chunk.astype(chunk.dtype.newbyteorder())
            yield np.ascontiguousarray(chunk if self._holds_bits(dtype) else _cast(chunk, dtype))

    def stage(self, change: Change) -> Callable[[], None]:
        array, indices = self._array, change.indices
        if not array.flags.writeable or overlaps_itself(array.shape, array.strides):
            raise BadTensorError(f"Tensor {quote(self._name)} cannot be written in place. Give a copy of it.")
        exact = self._holds_bits(change.dtype)
        if (
            not exact
            and change.dtype != "F16"
            and self.dtype != "F64"
            and (change.dtype, self.dtype) != ("BF16", "F32")
        ):
            self._check_range(change)
        target = array.view(np.dtype(f"i{array.itemsize}").newbyteorder(array.dtype.byteorder)) if exact else array

        def write() -> None:
            values = change.bits if exact else to_numpy(change)
            with np.errstate(over="ignore", invalid="ignore"):
                if indices is None:
                    np.copyto(target, values, casting="unsafe")
                elif target.flags.c_contiguous:
                    target.reshape(-1)[indices] = values
                else:
                    target[np.unravel_index(indices, target.shape)] = values

        return write

    def _check_range(self, change: Change) -> None:
        bits = change.bits.reshape(-1)
        for start in range(0, bits.size, CHUNK_ELEMENTS):
            values = to_numpy(Change(change.dtype, bits[start : start + CHUNK_ELEMENTS]))
            with np.errstate(over="ignore", invalid="ignore"):
                lost = np.isfinite(values) & ~np.isfinite(values.astype(self._array.dtype))
            if lost.any():
                raise cannot_hold(self._name, self.dtype, float(values[lost][0]))

    def _holds_bits(self, dtype: str) -> bool:
        return dtype == self.dtype or (_is_foreign(dtype) and self.dtype == f"U{bits_of(dtype)}")
