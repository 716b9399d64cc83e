"""torch modules, seen through their wrappers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._errors import BadTensorError, quote
from .names import without_marks
from .slot import shard_of
from .torch import check_plain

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
    held = (tensor for each in modules for tensor in (*each._parameters.values(), *each._buffers.values()))
    own = {id(tensor): tensor for tensor in map(shard_of, held) if tensor is not None}
    for name, whole in state.items():
        tensor = shard_of(whole)
        if id(tensor) in own or tensor.numel() == 0:
            continue
        check_plain(name, tensor)
        storage = tensor.untyped_storage().data_ptr()
        if not any(other.untyped_storage().data_ptr() == storage for other in own.values()):
            raise BadTensorError(
                f"state_dict() gives a copy of {quote(name)}, so writing to it would not change the module. "
                "Take the tensors from updates(), and give them to load_state_dict()."
            )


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

    state = {bare(name): value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    if writing:
        check_in_place((each for _, each in modules), state)
    return state
