"""One of the caller's tensors, whichever library holds it."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from .._errors import BadTensorError, WeightSyncError, error_of, quote
from .change import Change
from .region import Region

CHUNK_ELEMENTS = 1 << 20

Bits = Any
"""Signed integers as wide as a dtype: a NumPy array in host memory, and a torch tensor on a device."""


class Slot(Protocol):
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
    addresses: tuple[int, int] | None = None
    """Its range, if it lies in one piece of host memory, where threads can write its parts side by side."""

    @property
    def local(self) -> "Slot":
        """The elements of `region`, side by side."""
        return self

    def converts(self, dtype: str) -> bool:
        """Whether it can be read as that dtype, and written from it."""

    def holds_bits(self, dtype: str) -> bool:
        """Whether it does so without a cast."""
        return dtype == self.dtype

    def read(self, dtype: str, start: int, stop: int) -> Bits:
        """Flat and contiguous. It may be the tensor's own memory."""

    def check(self, changes: Sequence[Change]) -> None:
        """Raises if they cannot be written."""

    def write(self, changes: Sequence[Change]) -> None:
        """In order."""


def _window(tensor: Any, is_contiguous: bool, start: int, stop: int) -> tuple[Any, slice]:
    """A small view of a tensor with any strides that has a range of its elements, and where in the view that is."""
    while tensor.ndim > 1 and not is_contiguous:
        row = math.prod(tensor.shape[1:])
        low, high = start // row, -(-stop // row)
        start, stop = start - low * row, stop - low * row
        if high - low > 1:
            return tensor[low:high], slice(start, stop)
        tensor = tensor[low]
    return tensor.reshape(-1)[start:stop], slice(None)


def read_range(tensor: Any, is_contiguous: bool, start: int, stop: int) -> Any:
    view, span = _window(tensor, is_contiguous, start, stop)
    return view.reshape(-1)[span]


def write_range(bits: Bits, is_contiguous: bool, start: int, stop: int, where: Any, values: Bits) -> None:
    """`where` is a slice or indices, which count from `start`."""
    view, span = _window(bits, is_contiguous, start, stop)
    flat = view.reshape(-1)
    flat[span][where] = values
    if view.ndim > 1:
        view[...] = flat.reshape(view.shape)


def is_dtensor(value: object) -> bool:
    return hasattr(value, "_local_tensor") and hasattr(value, "placements")


def shard_of(value: Any) -> Any:
    """The first plain tensor in a wrapper: of a DTensor, what this rank has."""
    while is_dtensor(value) or hasattr(value, "__tensor_flatten__"):
        value = value._local_tensor if is_dtensor(value) else getattr(value, value.__tensor_flatten__()[0][0])
    return value


def check_strides(name: str, shape: tuple[int, ...], strides: tuple[int, ...], is_writable: bool) -> None:
    if not is_writable or (0 in strides and 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides))):
        raise BadTensorError(f"Tensor {quote(name)} cannot be written in place. Give a copy of it.")


def cannot_hold(name: str, dtype: str, value: float) -> WeightSyncError:
    message = f"Tensor {quote(name)} is {dtype} here, which cannot hold the model's value {value:g}."
    return error_of("lossy_write", f"{message} Give it a dtype with a wider range.")
