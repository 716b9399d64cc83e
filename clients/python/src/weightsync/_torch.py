"""torch tensors. Imported only by a process that has asked for torch. Every device takes the same path."""

import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import torch

from ._errors import BadTensorError, quote
from ._slot import (
    CHUNK_ELEMENTS,
    DTYPES,
    LIBRARY_NAMES,
    Array,
    Change,
    cannot_hold,
    is_float,
    overflow_at,
    overlaps_itself,
    sample_places,
)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _torch_dtype(dtype: str) -> torch.dtype:
    if not hasattr(torch, LIBRARY_NAMES[dtype]):
        raise BadTensorError(f"torch {torch.__version__} has no dtype for {dtype}. Upgrade it.")
    return getattr(torch, LIBRARY_NAMES[dtype])


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Signed integers keep NaN payloads, and have the indexing kernels that the rarer dtypes lack."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def to_torch(change: Change) -> torch.Tensor:
    return torch.from_numpy(change.bits).view(_torch_dtype(change.dtype))


def check_plain(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise BadTensorError(f"Tensor {quote(name)} has no memory yet. Materialise it first, as with to_empty().")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or is_wrapper:
        raise BadTensorError(
            f"Tensor {quote(name)} is sparse, nested or a wrapper such as DTensor. "
            "Give a plain one, as from to_dense() or full_tensor()."
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise BadTensorError(f"The memory of tensor {quote(name)} has been freed. Give it some first.")


def sample(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    bits = as_bits(tensor).take(torch.from_numpy(sample_places(tensor.numel())).to(tensor.device))
    return np.asarray(bits.cpu().view(tensor.dtype).to(torch.complex128 if tensor.is_complex() else torch.float64))


def _check_range(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    """Refuses what a cast would turn into infinity or NaN, or cut down to the largest value."""
    info = torch.finfo(dtype)
    has_infinity = bool(torch.tensor(math.inf).to(dtype).float().isinf())
    if info.max >= torch.finfo(values.dtype).max and has_infinity:
        return
    limit = overflow_at(info.max, info.eps)
    for chunk in values.reshape(-1).split(CHUNK_ELEMENTS) if values.numel() else ():
        low, high = torch.aminmax(chunk.float() if chunk.element_size() == 1 else chunk)
        if -limit < float(low) and float(high) < limit:
            continue
        wide = chunk.double()
        lost = wide[(wide.abs() >= limit) & (wide.isfinite() | (not has_infinity))]
        if len(lost):
            raise cannot_hold(name, DTYPES[str(dtype).removeprefix("torch.")], float(lost[0]))


class TorchSlot:
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        check_plain(name, tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in DTYPES:
            raise BadTensorError(f"Tensor {quote(name)} is {dtype}, which this client does not support. Cast it.")
        self._name = name
        self._tensor = tensor.detach()
        self._is_lazy_view = bool(tensor.is_conj() or tensor.is_neg())
        self.dtype = DTYPES[dtype]
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.device: Hashable = tensor.device
        place = tensor.data_ptr() if tensor.numel() and not self._is_lazy_view else name
        self.memory: Hashable = (tensor.device, place, dtype, self.shape, tensor.stride())

    def converts(self, dtype: str) -> bool:
        return dtype == self.dtype or (is_float(dtype) and is_float(self.dtype) and dtype in LIBRARY_NAMES)

    def chunks(self, dtype: str) -> Iterator[Array]:
        flat = self._tensor.resolve_conj().resolve_neg().reshape(-1)
        for start in range(0, flat.numel(), CHUNK_ELEMENTS):
            chunk = flat[start : start + CHUNK_ELEMENTS].to(_torch_dtype(dtype))
            yield np.ascontiguousarray(as_bits(chunk).cpu().numpy())

    def stage(self, change: Change) -> Callable[[], None]:
        target, values = self._tensor, to_torch(change)
        if self._is_lazy_view or overlaps_itself(self.shape, target.stride()):
            raise BadTensorError(f"Tensor {quote(self._name)} cannot be written in place. Give a clone of it.")
        if values.dtype != target.dtype:
            _check_range(self._name, values, target.dtype)
        if change.indices is None:
            # Whole tensors wait in host memory: the device may have no room for a second model.
            if values.dtype == target.dtype:
                target, values = as_bits(target), as_bits(values)
            return _without_autograd(lambda: target.copy_(values))
        values = as_bits(values.to(target.dtype)).to(target.device)
        target = as_bits(target)
        axes: tuple[Array, ...]
        if target.is_contiguous():
            target, axes = target.view(-1), (change.indices,)
        else:
            axes = np.unravel_index(change.indices, self.shape)
        where = tuple(torch.from_numpy(axis.astype(np.int64)).to(target.device) for axis in axes)
        return _without_autograd(lambda: target.index_put_(where, values))

    def synchronize(self) -> None:
        device = self._tensor.device
        if device.type == "mps":
            torch.mps.synchronize()
        elif hasattr(getattr(torch, device.type, None), "synchronize"):
            getattr(torch, device.type).synchronize(device)


def _without_autograd(write: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        # Unlike no_grad, this also allows writing to tensors that were made in inference mode.
        with torch.inference_mode():
            write()

    return run
