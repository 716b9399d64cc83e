"""torch modules, seen through their wrappers."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._errors import BadTensorError, quote
from .names import without_marks
from .partitioned import Span, flat_shards, is_flattened, is_partitioned, shard_or_whole
from .quantized import flattened, is_bitsandbytes, is_staged, layer_state
from .slot import shard_of
from .torch import check_plain, check_whole

_PARALLEL = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}
_INNER = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def _is_parallel(module: Any) -> bool:
    return "module" in module._modules and any(each.__name__ in _PARALLEL for each in type(module).__mro__)


def unwrap(module: Any) -> Any:
    while True:
        inner = ["module"] if _is_parallel(module) else _INNER
        name = next((name for name in inner if name in module._modules), None)
        if name is None:
            return module
        module = module._modules[name]


def class_of(module: Any) -> type:
    """FSDP2 gives a module a class of its own making."""
    kind = type(module)
    return kind.__bases__[-1] if any(base.__name__ == "FSDPModule" for base in kind.__bases__) else kind


def check_in_place(modules: Iterable[Any], state: Mapping[str, Any]) -> None:
    """Only of `state`: the module's other tensors may be of any kind."""
    held = [each for module in modules for each in (*module._parameters.values(), *module._buffers.values())]
    own = set(map(id, held))
    if not own.issuperset(map(id, state.values())):
        own.update(id(part) for each in held for part in flattened("", each).values())
    for name, whole in state.items():
        if isinstance(getattr(whole, "placements", None), Span):
            raise BadTensorError(
                f"Tensor {quote(name)} is sharded by FSDP1 or ZeRO-3, which keep copies that a write would miss. "
                "Load the weights before sharding the module, or use FSDP2."
            )
        if id(whole) in own or is_staged(whole) or (tensor := shard_of(whole)).numel() == 0:
            continue
        check_plain(name, tensor)
        plain = (shard_of(each) for each in held if each is not None and each.layout == torch.strided)
        if not any(each.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() for each in plain):
            raise BadTensorError(
                f"state_dict() gives a copy of {quote(name)}, so writing to it would not change the module. "
                "Take the tensors from updates(), and give them to load_state_dict()."
            )


def plain_tensors(name: str, value: object) -> dict[str, Any]:
    """What travels of one entry of a state dict: all of its weights, or else it raises."""
    if isinstance(value, torch.Tensor):
        check_whole(name, value)
        return flattened(name, value)
    if any(isinstance(each, torch.Tensor | torch.ScriptObject) for each in tree_leaves(value)):
        raise BadTensorError(
            f"{quote(name)} is a {type(value).__name__} with weights inside, which cannot travel. Keep them as "
            "parameters or buffers. If they are quantised, use torchao or bitsandbytes, or give the float model."
        )
    return {}


def state_of(modules: list[tuple[str, Any]], of_layer: Callable[[Any], Mapping[str, Any]]) -> dict[str, Any]:
    """The state dict of the first of `named_modules()`, with `of_layer` for the layers of bitsandbytes."""
    layers = [each for _, each in modules]
    is_quantised = "bitsandbytes" in sys.modules and any(map(is_bitsandbytes, layers))
    # FSDP1's hooks would gather the model.
    if not is_quantised and not is_flattened(layers):
        return {name: shard_or_whole(name, each) for name, each in layers[0].state_dict(keep_vars=True).items()}
    state: dict[str, Any] = {}
    for path, each in modules:
        own = dict(of_layer(each)) if is_bitsandbytes(each) else {}
        if not own:
            each._save_to_state_dict(own, "", True)
        own = {key: shard_or_whole(key, tensor) for key, tensor in own.items() if key != "_flat_param"}
        # As the wrappers' own hooks would have them.
        prefix = re.sub(r"(?<![^.])_(fsdp|checkpoint)_wrapped_module\.", "", path and f"{path}.")
        state |= {prefix + key: tensor for key, tensor in (own | flat_shards(each)).items()}
    return state


def module_tensors(module: Any, writing: bool) -> dict[str, Any]:
    """Parameters and persistent buffers, named as if nothing were wrapped, without extra state that is no tensor."""
    modules = list(module.named_modules(remove_duplicate=False))
    parallel = [without_marks(f"{path}.").lstrip(".") for path, each in modules if _is_parallel(each)]

    def bare(name: str) -> str:
        name = without_marks(name)
        for path in reversed(parallel):
            if name.startswith(f"{path}module."):
                name = path + name.removeprefix(f"{path}module.")
        return name

    if any("quant_state" in vars(each) for _, each in modules) and is_partitioned([each for _, each in modules]):
        raise BadTensorError("FSDP1 and ZeRO-3 keep 4-bit weights apart from their scales. Publish the adapter alone.")
    state: dict[str, Any] = {}
    for name, value in state_of(modules, lambda layer: layer_state(layer, writing)).items():
        state |= plain_tensors(bare(name), value)
    if writing:
        check_in_place((each for _, each in modules), state)
    return state
