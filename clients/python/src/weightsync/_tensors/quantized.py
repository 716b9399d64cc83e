"""Quantised weights, as the plain tensors that they are made of."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import torch

from .slot import is_dtensor, shard_of

_FORMLESS = re.compile("kernel_preference|mm_config|tensor_meta|dtype")
"""What a wrapper of torchao holds that has no bearing on what its parts mean."""
_STATE_BYTES = 320


def flattened(name: str, tensor: Any) -> dict[str, Any]:
    """A wrapper's parts, as torchao names them in a file, and an empty tensor whose name says how they are meant."""
    if not hasattr(tensor, "__tensor_flatten__") or is_dtensor(tensor):
        return {name: tensor}
    if ((inner := shard_of(tensor)).shape, inner.dtype) == (tensor.shape, tensor.dtype):
        return {name: inner}
    keys, context = tensor.__tensor_flatten__()
    if isinstance(context, dict):
        context = {key: value for key, value in context.items() if value and not _FORMLESS.fullmatch(key)}
    form = hashlib.sha256(repr((tuple(tensor.shape), context)).encode()).hexdigest()[:8]
    path, dot, leaf = name.rpartition(".")
    parts = {f"{path}{dot}_{leaf}_as_{type(tensor).__name__}_{form}": torch.empty(0, dtype=torch.uint8, device="cpu")}
    for key in keys:
        parts |= flattened(f"{path}{dot}_{leaf}_{key}", getattr(tensor, key))
    return parts


def staged(tensor: torch.Tensor, install: Callable[[], None] | None = None) -> torch.Tensor:
    """Marks one that is no parameter or buffer, but reaches its layer once `install` has run."""
    view = tensor.detach()
    view._weightsync_install = install
    return view


def is_staged(tensor: Any) -> bool:
    return hasattr(tensor, "_weightsync_install")


def install(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if put := getattr(tensor, "_weightsync_install", None):
            put()


def is_bitsandbytes(module: Any) -> bool:
    return hasattr(weight := module._parameters.get("weight"), "quant_state") or hasattr(weight, "SCB")


def _unpacked(weight: Any, writing: bool) -> tuple[torch.Tensor, Any]:
    """On a CPU the first request repacks the weight and rounds its scales, so a follower keeps those that it wrote."""
    data, state = weight.data, weight.quant_state
    exact = vars(state).get("_weightsync_exact") if writing else None
    if getattr(state, "packing_format_for_cpu", False):
        data, state = import_module("bitsandbytes.functional")._convert_weight_packed_for_cpu_inverse(
            data, copy.copy(state)
        )
        state = copy.copy(exact or state)
    if writing:
        vars(state).pop("_weightsync_exact", None)
        state._weightsync_exact = copy.copy(state)
    return data, state


def layer_state(layer: Any, writing: bool) -> dict[str, Any]:
    """What a layer of bitsandbytes saves. Its own `state_dict()` changes a 4-bit one, even under a reader."""
    if not getattr(layer.weight, "quant_state", None):
        own: dict[str, Any] = {}
        layer._save_to_state_dict(own, "", True)
        return {name: each if name in layer._parameters else staged(each) for name, each in own.items()}
    data, state = _unpacked(layer.weight, writing)
    stats = state.as_dict(packed=True)
    for name in stats if state.nested else ():
        # It is JSON with a number in it, whose length would change the layout at every step.
        if name.startswith("quant_state"):
            stats[name] = torch.nn.functional.pad(stats[name], (0, _STATE_BYTES - len(stats[name])), value=ord(" "))

    def put() -> None:
        loaded = type(state).from_dict(dict(stats), data.device)
        if loaded.shape != state.shape:
            raise ValueError(f"A 4-bit weight has shape {list(state.shape)} here, not {list(loaded.shape)}.")
        if state.nested:
            state.offset.data.copy_(loaded.offset)
        state.dtype = loaded.dtype
        layer.weight.data, layer.weight.quant_state, layer.quant_state = data, state, state

    own = {name: each for name, each in layer._parameters.items() if each is not None} | {"weight": staged(data, put)}
    return own | {f"weight.{name}": staged(each) for name, each in stats.items()}


def dequantized(layer: Any, tensor: Any) -> torch.Tensor | None:
    """The values of one of a layer's parameters, if it is quantised in a way that is known here."""
    if getattr(tensor, "quant_state", None):
        return import_module("bitsandbytes.functional").dequantize_4bit(*_unpacked(tensor, False))
    if hasattr(tensor, "SCB") and tensor.dtype == torch.int8:
        return tensor.data * (layer.state.SCB if tensor.SCB is None else tensor.SCB)[:, None] / 127
    if not is_dtensor(tensor) and shard_of(tensor).dtype != tensor.dtype:
        return tensor.get_original_weight() if hasattr(tensor, "get_original_weight") else tensor.dequantize()
    return None
