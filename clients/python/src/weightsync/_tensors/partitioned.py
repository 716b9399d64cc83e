"""FSDP1 and DeepSpeed's ZeRO-3, which flatten each parameter and give a rank one range of it.

A parameter is seen as a stand-in: a tensor of its true shape with no memory, which tells its shard as a DTensor does.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from .._errors import BadTensorError, quote
from .names import without_marks

_flattened: "weakref.WeakKeyDictionary[Any, dict[str, Callable[[], Any]]]" = weakref.WeakKeyDictionary()
"""What gives each of a module's own tensors under FSDP1. None of it refers strongly to a module."""
_noted: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The wrappers that have been looked at, and the modules whose wrappers have been looked for."""


class Span(NamedTuple):
    """A stand-in's placement."""

    start: int
    parameter: Hashable
    """Equal for those that are tied."""


def _stand_in(shape: Iterable[int], local: torch.Tensor, span: Span) -> torch.Tensor:
    whole = torch.empty(tuple(shape), dtype=local.dtype, device="meta")
    whole._local_tensor, whole.placements = local, span
    return whole


def _refusal(key: str, cause: str) -> BadTensorError:
    remedy = "Gather a full state dict, and give that on one rank."
    return BadTensorError(f"The shards of a parameter {quote(key)} cannot be published, since {cause}. {remedy}")


def shard_or_whole(key: str, parameter: Any) -> Any:
    """A stand-in if ZeRO-3 has partitioned it."""
    if not hasattr(parameter, "ds_id"):
        return parameter
    local = parameter.ds_tensor
    if local.final_location == "nvme" or local.numel() != local.ds_numel or hasattr(local, "ds_quant_scale"):
        raise _refusal(key, "ZeRO-3 has quantised them or put them away, as on NVMe")
    if getattr(parameter, "tensor_model_parallel", False) or not getattr(parameter, "allreduce", True):
        raise _refusal(key, "DeepSpeed has also split it by tensor or by expert")
    # The last ranks' shards end in padding.
    start = min(parameter.ds_numel, local.ds_numel * torch.distributed.get_rank(parameter.ds_process_group))
    return _stand_in(parameter.ds_shape, local.detach()[: parameter.ds_numel - start], Span(start, id(parameter)))


def _fsdp_shard(wrapper: Callable[[], Any], index: int) -> torch.Tensor:
    flat = wrapper()._flat_param
    key, part = flat._param_infos[index].param_name, flat._shard_param_infos[index]
    if wrapper().training_state.name == "SUMMON_FULL_PARAMS":
        raise _refusal(key, "they are out of date inside summon_full_params()")
    if flat._param_extensions[index] is not None or not flat._contiguities[index]:
        raise _refusal(key, "FSDP1 has flattened one that is tensor-parallel or not contiguous")
    # A forward pass points the flat parameter at a gathered copy. Before the first, it is the shard.
    local = getattr(flat, "_local_shard", flat).detach().narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0)
    return _stand_in(flat._shapes[index], local, Span(part.intra_param_start_idx or 0, (id(flat), index)))


def _fsdp_buffer(module: Callable[[], Any], key: str, dtype: torch.dtype) -> torch.Tensor:
    """Mixed precision narrows it at the first forward pass."""
    return module()._buffers[key].to(dtype)


def _note(wrapper: Any) -> None:
    _noted.add(wrapper)
    if (flat := wrapper._flat_param) is not None:
        places = {(each.module, each.param_name): at for at, each in enumerate(flat._param_infos)}
        for each in flat._shared_param_infos:
            places[each.module, each.param_name] = places[each.prim_module, each.prim_param_name]
        for (module, key), at in places.items():
            _flattened.setdefault(module, {})[key] = partial(_fsdp_shard, weakref.ref(wrapper), at)
    for path, module in wrapper.named_modules():
        for key in module._buffers.keys() - module._non_persistent_buffers_set:
            if dtype := wrapper._buffer_name_to_orig_dtype.get(without_marks(f"{path}.{key}")):
                _flattened.setdefault(module, {})[key] = partial(_fsdp_buffer, weakref.ref(module), key, dtype)


def is_flattened(modules: list[Any]) -> bool:
    """By FSDP1. It takes a module and all that are in it, which `flat_shards` then knows."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not fsdp or not modules:
        return False
    candidates = modules
    if vars(modules[0]).get("_is_fsdp_managed_module") and modules[0] not in _noted:
        # Nothing leads from a module to the wrapper that has its parameters, and a trainer's callback gets the module.
        candidates = gc.get_objects()
    for each in candidates:
        if issubclass(type(each), fsdp.FullyShardedDataParallel) and "_handle" in vars(each) and each not in _noted:
            _note(each)
    if candidates is not modules:
        _noted.add(modules[0])
    return any(each in _flattened for each in modules)


def is_partitioned(modules: list[Any]) -> bool:
    parameters = (each for module in modules for each in module._parameters.values())
    return is_flattened(modules) or ("deepspeed" in sys.modules and any(hasattr(each, "ds_id") for each in parameters))


def flat_shards(module: Any) -> dict[str, Any]:
    """What stands in for a module's own tensors under FSDP1."""
    return {key: make() for key, make in _flattened.get(module, {}).items()}


def parameter_of(module: Any, key: str) -> Any:
    make = _flattened.get(module, {}).get(key)
    return make() if make else shard_or_whole(key, module._parameters[key])
