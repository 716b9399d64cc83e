"""NumPy arrays. NumPy has no bf16 or 8-bit floats: those of ml_dtypes work, and so do unsigned integers as bits."""

from collections.abc import Sequence

import numpy as np

from .._errors import BadTensorError, quote
from .change import Array, Change
from .dtypes import DTYPES, LIBRARY_NAMES, WIDE_FLOATS, bits_of
from .slot import Slot, cannot_hold, check_strides, read_range, write_range

_NAMES = {np.dtype(name): ours for name, ours in DTYPES.items() if "float8" not in name and name != "bfloat16"}
"""`dtype.name` is slow."""


def _is_foreign(dtype: str) -> bool:
    return dtype == "BF16" or dtype.startswith("F8")


def numpy_dtype(dtype: str) -> str:
    """BF16 is widened to float32, which is exact. 8-bit floats stay bits."""
    return "float32" if dtype == "BF16" else "uint8" if _is_foreign(dtype) else LIBRARY_NAMES[dtype]


def to_numpy(dtype: str, bits: Array) -> Array:
    wide = np.left_shift(bits, 16, out=np.empty(bits.shape, "i4"), dtype="i4") if dtype == "BF16" else bits
    return wide.view(numpy_dtype(dtype))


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


def write_bits(target: Array, change: Change, bits: Array) -> None:
    """`bits` stands for the change's own, in the target's width."""
    where = slice(None) if change.indices is None else change.indices.astype(np.intp)
    if target.flags.c_contiguous or isinstance(where, slice):
        write_range(target, target.flags.c_contiguous, change.start, change.stop, where, bits)
    else:
        target.flat[where + change.start] = bits


class NumpySlot(Slot):
    def __init__(self, name: str, array: Array) -> None:
        dtype = _NAMES.get(array.dtype) or DTYPES.get(array.dtype.name)
        if not dtype:
            raise BadTensorError(f"Tensor {quote(name)} is {array.dtype}, which safetensors has no dtype for.")
        self._array = np.asarray(array)
        self.name, self.dtype, self.shape, address = name, dtype, array.shape, array.ctypes.data
        self.memory = (address if array.size else name, array.dtype, array.shape, array.strides)
        self.addresses = (address, address + array.nbytes) if array.size and array.flags.c_contiguous else None

    def converts(self, dtype: str) -> bool:
        return self.holds_bits(dtype) or (dtype in WIDE_FLOATS and self.dtype in WIDE_FLOATS)

    def holds_bits(self, dtype: str) -> bool:
        return dtype == self.dtype or (_is_foreign(dtype) and self.dtype == f"U{bits_of(dtype)}")

    def read(self, dtype: str, start: int, stop: int) -> Array:
        values = read_range(self._array, bool(self.addresses), start, stop)
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        values = values if self.holds_bits(dtype) else _cast(values, dtype)
        return values.view(f"i{values.itemsize}")

    def check(self, changes: Sequence[Change]) -> None:
        check_strides(self.name, self.shape, self._array.strides, self._array.flags.writeable)
        for change in changes:
            if self.holds_bits(change.dtype) or bits_of(self.dtype) > bits_of(change.dtype):
                continue
            values = to_numpy(change.dtype, change.bits)
            lost = np.isfinite(values) & ~np.isfinite(self._converted(change))
            if lost.any():
                raise cannot_hold(self.name, self.dtype, float(values[lost][0]))

    def write(self, changes: Sequence[Change]) -> None:
        integers = np.dtype(f"i{self._array.itemsize}").newbyteorder(self._array.dtype.byteorder)
        for change in changes:
            bits = change.bits if self.holds_bits(change.dtype) else self._converted(change).view(integers)
            write_bits(self._array.view(integers), change, bits)

    def _converted(self, change: Change) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return to_numpy(change.dtype, change.bits).astype(self._array.dtype, copy=False)
