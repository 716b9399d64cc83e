"""torch modules, seen through their wrappers."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._errors import BadTensorError, quote
from .names import without_marks
from .quantized import flattened, is_bitsandbytes, is_staged, layer_state
from .slot import shard_of
from .torch import check_plain, check_whole, not_whole

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def unwrap(module: Any) -> Any:
    while True:
        inner = ["module"] if isinstance(module, _PARALLEL) else ["_orig_mod", "_checkpoint_wrapped_module"]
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
    if any(type(each).__name__ == "FullyShardedDataParallel" and each.world_size > 1 for _, each in modules):
        raise not_whole("The module is")
    if "bitsandbytes" not in sys.modules or not any(is_bitsandbytes(each) for _, each in modules):
        return dict(modules[0][1].state_dict(keep_vars=True))
    state: dict[str, Any] = {}
    for path, each in modules:
        prefix = path and f"{path}."
        if is_bitsandbytes(each):
            state |= {prefix + name: tensor for name, tensor in of_layer(each).items()}
        else:
            each._save_to_state_dict(state, prefix, True)
    return state


def module_tensors(module: Any, writing: bool) -> dict[str, Any]:
    """Parameters and persistent buffers, named as if nothing were wrapped, without extra state that is no tensor."""
    modules = list(module.named_modules(remove_duplicate=False))
    parallel = [without_marks(f"{path}.").lstrip(".") for path, each in modules if isinstance(each, _PARALLEL)]

    def bare(name: str) -> str:
        name = without_marks(name)
        for path in reversed(parallel):
            if name.startswith(f"{path}module."):
                name = path + name.removeprefix(f"{path}module.")
        return name

    state: dict[str, Any] = {}
    for name, value in state_of(modules, lambda layer: layer_state(layer, writing)).items():
        state |= plain_tensors(bare(name), value)
    if writing:
        check_in_place((each for _, each in modules), state)
    return state
