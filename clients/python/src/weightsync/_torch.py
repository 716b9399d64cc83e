"""torch tensors. Imported only by a process that has asked for torch. Every device takes the same path."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from ._errors import BadTensorError, quote
from ._slot import CHUNK_ELEMENTS, DTYPES, LIBRARY_NAMES, Array, Change, is_float, overlaps_itself

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _torch_dtype(dtype: str) -> torch.dtype:
    if not hasattr(torch, LIBRARY_NAMES[dtype]):
        raise BadTensorError(f"torch {torch.__version__} has no dtype for {dtype}. Upgrade it.")
    return getattr(torch, LIBRARY_NAMES[dtype])


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Signed integers keep NaN payloads, and have the indexing kernels that the rarer dtypes lack."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def to_torch(change: Change) -> torch.Tensor:
    return torch.from_numpy(change.bits).view(_torch_dtype(change.dtype))


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise BadTensorError(f"Tensor {quote(name)} has no memory yet. Materialise it first, as with to_empty().")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or is_wrapper:
        raise BadTensorError(
            f"Tensor {quote(name)} is sparse, nested or a wrapper such as DTensor. "
            "Give a plain one, as from to_dense() or full_tensor()."
        )


def module_tensors(module: torch.nn.Module, writing: bool) -> dict[str, Any]:
    """Parameters and persistent buffers. A module's extra state that is no tensor is left alone."""
    state = {name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    if not writing:
        return state
    own = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    for name, tensor in state.items():
        _check_plain(name, tensor)
        if id(tensor) in own or tensor.numel() == 0:
            continue
        storage = tensor.untyped_storage().data_ptr()
        if not any(other.untyped_storage().data_ptr() == storage for other in own.values()):
            raise BadTensorError(
                f"state_dict() gives a copy of {quote(name)}, so writing to it would not change the module. "
                "Take the tensors from updates(), and give them to load_state_dict()."
            )
    return state


class TorchSlot:
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        _check_plain(name, tensor)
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
            yield np.ascontiguousarray(_as_bits(chunk).cpu().numpy())

    def stage(self, change: Change) -> Callable[[], None]:
        target, values = self._tensor, to_torch(change)
        if self._is_lazy_view or overlaps_itself(self.shape, target.stride()):
            raise BadTensorError(f"Tensor {quote(self._name)} cannot be written in place. Give a clone of it.")
        if change.indices is None:
            # Whole tensors wait in host memory: the device may have no room for a second model.
            if values.dtype == target.dtype:
                target, values = _as_bits(target), _as_bits(values)
            return _without_autograd(lambda: target.copy_(values))
        values = _as_bits(values.to(target.dtype)).to(target.device)
        target = _as_bits(target)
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
