"""torch tensors. Imported only by a process that has asked for torch."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from .._errors import BadTensorError, quote
from .change import Array, Change
from .dtypes import DTYPES, LIBRARY_NAMES, is_float
from .numpy import write_bits
from .slot import Bits, Slot, cannot_hold, check_strides, read_range, write_range

HOST_DEVICE = "cpu"
"""NumPy has a tenth of torch's overhead there. Tests clear this, and so run the code for devices on the CPU."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NAMES = {getattr(torch, name): ours for name, ours in DTYPES.items() if hasattr(torch, name)}


def _torch_dtype(dtype: str) -> torch.dtype:
    if not hasattr(torch, LIBRARY_NAMES[dtype]):
        raise BadTensorError(f"torch {torch.__version__} has no dtype for {dtype}. Upgrade it.")
    return getattr(torch, LIBRARY_NAMES[dtype])


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Signed integers keep NaN payloads, and have the indexing kernels that the rarer dtypes lack."""
    return tensor.view(_INTEGERS[tensor.element_size()])


class _HostMemory:
    """`Tensor.numpy()` would forbid resizing the storage for good, which is how FSDP and sleeping engines free it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        width = tensor.element_size()
        self.__array_interface__ = {
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * width for stride in tensor.stride()),
            "typestr": f"<i{width}",
            "data": (tensor.data_ptr(), False),
            "version": 3,
        }


def to_torch(dtype: str, bits: Array) -> torch.Tensor:
    return torch.from_numpy(bits).view(_torch_dtype(dtype))


def check_plain(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise BadTensorError(f"Tensor {quote(name)} has no memory yet. Materialise it first, as with to_empty().")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or is_wrapper:
        raise BadTensorError(
            f"Tensor {quote(name)} is sparse, nested, or a wrapper that cannot be taken apart. "
            "Give a plain one or a DTensor, as from to_dense() or dequantize()."
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise BadTensorError(f"The memory of tensor {quote(name)} has been freed. Give it some first.")


def check_whole(name: str, tensor: torch.Tensor) -> None:
    """ZeRO-3 and FSDP1 leave flat or empty parameters in a module. Detached, a weight with no elements tells."""
    is_empty = tensor.size() == (0,) and not torch.nn.parameter.is_lazy(tensor)
    is_flat = hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened") or name.endswith("_flat_param")
    if is_flat or (is_empty and (hasattr(tensor, "ds_shape") or name.endswith(".weight"))):
        raise BadTensorError(
            f"Tensor {quote(name)} is sharded by FSDP1 or ZeRO-3, so no rank has the whole. Use FSDP2, or gather a "
            "full state dict and give that on one rank, or save whole checkpoints and publish those with "
            '"weightsync publish --watch".'
        )


def _check_range(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    """Refuses what a cast would turn into infinity or NaN, or cut down to the largest value."""
    info = torch.finfo(dtype)
    has_infinity = bool(torch.tensor(math.inf, device="cpu").to(dtype).float().isinf())
    if info.max >= torch.finfo(values.dtype).max and has_infinity:
        return
    # The least magnitude that does not round to the largest value, or below it.
    limit = info.max + 2.0 ** math.floor(math.log2(info.max)) * info.eps / 2
    low, high = torch.aminmax(values.float() if values.element_size() == 1 else values)
    if not (-limit < float(low) and float(high) < limit):
        wide = values.double()
        lost = wide[(wide.abs() >= limit) & (wide.isfinite() | (not has_infinity))]
        if len(lost):
            raise cannot_hold(name, _NAMES[dtype], float(lost[0]))


class TorchSlot(Slot):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        check_plain(name, tensor)
        dtype = _NAMES.get(tensor.dtype)
        if not dtype:
            raise BadTensorError(f"Tensor {quote(name)} is {tensor.dtype}, which the client does not support. Cast it.")
        self._tensor, self._is_contiguous = tensor.detach(), tensor.is_contiguous()
        self._is_lazy_view = bool(tensor.is_conj() or tensor.is_neg())
        self.name, self.dtype, self.shape, device = name, dtype, tuple(tensor.shape), tensor.device
        self.device = None if device.type == HOST_DEVICE else device
        address = tensor.data_ptr() if tensor.numel() and not self._is_lazy_view else 0
        self.memory = (device, address or name, dtype, self.shape, tensor.stride())
        if address and self.device is None and self._is_contiguous:
            self.addresses = (address, address + tensor.nbytes)

    def converts(self, dtype: str) -> bool:
        return dtype == self.dtype or (is_float(dtype) and is_float(self.dtype) and dtype in LIBRARY_NAMES)

    def read(self, dtype: str, start: int, stop: int) -> Bits:
        if self.device is None and dtype == self.dtype and not self._is_lazy_view:
            return np.ascontiguousarray(read_range(self._host_bits, self._is_contiguous, start, stop))
        values = read_range(self._tensor, self._is_contiguous, start, stop)
        values = values.resolve_conj().resolve_neg().to(_torch_dtype(dtype)).contiguous()
        return np.asarray(_HostMemory(values)) if self.device is None else as_bits(values)

    def check(self, changes: Sequence[Change]) -> None:
        check_strides(self.name, self.shape, self._tensor.stride(), not self._is_lazy_view)
        for change in changes:
            if change.dtype != self.dtype and len(change.bits):
                _check_range(self.name, to_torch(change.dtype, change.bits), self._tensor.dtype)

    def write(self, changes: Sequence[Change]) -> None:
        if self.device is not None:
            # Unlike no_grad, this also allows writing to tensors that were made in inference mode.
            with torch.inference_mode():
                for change in changes:
                    self._scatter(change)
        else:
            for change in changes:
                write_bits(self._host_bits, change, self._own_bits(change))
        # As torch's own writes do, so that autograd and caches notice.
        if not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)

    @cached_property
    def _host_bits(self) -> Array:
        if not self._tensor.untyped_storage().nbytes():
            raise BadTensorError(f"The memory of tensor {quote(self.name)} was freed while it was in use.")
        return np.asarray(_HostMemory(self._tensor))

    def _own_bits(self, change: Change) -> Array:
        if change.dtype == self.dtype:
            return change.bits
        return np.asarray(as_bits(to_torch(change.dtype, change.bits).to(self._tensor.dtype)).numpy())

    def _scatter(self, change: Change) -> None:
        """It copies from ordinary memory, since going through pinned memory would take a second pass."""
        target, (_, start, stop, _, indices) = as_bits(self._tensor), change
        where: slice | torch.Tensor = slice(None)
        if indices is not None:
            fits = indices.itemsize == 4 and stop - start <= 2**31
            where = torch.from_numpy(indices.view("i4") if fits else indices.astype("i8")).to(target.device).long()
        values = torch.from_numpy(self._own_bits(change)).to(target.device)
        write_range(target, self._is_contiguous, start, stop, where, values)


def synchronize(device: torch.device) -> None:
    if wait := getattr(getattr(torch, device.type, None), "synchronize", None):
        wait(*() if device.type == "mps" else (device,))
