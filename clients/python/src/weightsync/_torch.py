"""torch tensors. Imported only by a process that has asked for torch."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain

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


class _HostMemory:
    """`Tensor.numpy()` would forbid resizing the storage for good, which is how FSDP and sleeping engines free it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "shape": (tensor.numel(),),
            "typestr": f"<i{tensor.element_size()}",
            "data": (tensor.data_ptr(), False),
            "version": 3,
        }


def _is_flat_in_host(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    end = (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
    return bool(tensor.element_size() in _INTEGERS and tensor.numel() and end <= tensor.untyped_storage().nbytes())


def _host_bits(tensor: torch.Tensor) -> Array | None:
    """A flat view of its memory, to use at once. NumPy has a tenth of torch's overhead, and starts no threads."""
    return np.asarray(_HostMemory(tensor)) if _is_flat_in_host(tensor) else None


def to_torch(change: Change) -> torch.Tensor:
    return torch.from_numpy(change.bits).view(_torch_dtype(change.dtype))


def check_plain(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise BadTensorError(f"Tensor {quote(name)} has no memory yet. Materialise it first, as with to_empty().")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or is_wrapper:
        raise BadTensorError(
            f"Tensor {quote(name)} is sparse, nested or a wrapper such as a quantized tensor. "
            "Give a plain one or a DTensor, as from to_dense() or dequantize()."
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise BadTensorError(f"The memory of tensor {quote(name)} has been freed. Give it some first.")


def sample(tensor: torch.Tensor) -> bytes:
    places = sample_places(tensor.numel())
    if (bits := _host_bits(tensor)) is not None:
        return bits.take(places).tobytes()
    bits = as_bits(tensor.detach().resolve_conj().resolve_neg())
    return bytes(bits.take(torch.from_numpy(places).to(tensor.device)).cpu().numpy().tobytes())


def sampled_values(sample: bytes, dtype: torch.dtype) -> Array:
    values = torch.frombuffer(bytearray(sample), dtype=dtype)
    return np.asarray(values.to(torch.complex128 if dtype.is_complex else torch.float64))


def _through_pinned(chunks: Iterator[torch.Tensor], device: torch.device) -> Iterator[Array]:
    """Each copy runs on the current stream while the one before is used. Only that stream is waited for."""
    flying: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()
    for chunk in chain(chunks, [None]):
        if chunk is not None:
            host = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu", pin_memory=True)
            host.copy_(chunk, non_blocking=True)
            flying.append((host, torch.cuda.current_stream(device).record_event()))
        while len(flying) > (chunk is not None):
            host, copied = flying.popleft()
            copied.synchronize()
            yield host.numpy()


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
        starts = range(0, self._tensor.numel(), CHUNK_ELEMENTS)
        if dtype == self.dtype and (bits := _host_bits(self._tensor)) is not None:
            return (bits[start : start + CHUNK_ELEMENTS] for start in starts)
        flat = self._tensor.resolve_conj().resolve_neg().reshape(-1)
        chunks = (as_bits(flat[start : start + CHUNK_ELEMENTS].to(_torch_dtype(dtype))) for start in starts)
        if flat.is_cuda:
            return _through_pinned(chunks, flat.device)
        return (np.ascontiguousarray(chunk.cpu().numpy()) for chunk in chunks)

    def stage(self, change: Change) -> Callable[[], None]:
        target = self._tensor
        if change.dtype == self.dtype and _is_flat_in_host(target):
            return partial(self._write_bits, change)
        values = to_torch(change)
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

    def _write_bits(self, change: Change) -> None:
        bits = _host_bits(self._tensor)
        if bits is None:
            raise BadTensorError(f"The memory of tensor {quote(self._name)} was freed during an update.")
        if change.indices is None:
            np.copyto(bits, change.bits.reshape(-1))
        else:
            bits[change.indices.astype(np.intp)] = change.bits
        # As torch's own writes do, so that autograd and caches notice.
        if not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)


def synchronize(device: torch.device) -> None:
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
