"""What callers hand in as weights, and what they get back."""

import io
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from importlib import import_module
from itertools import chain, islice
from typing import Any, Literal, Protocol

import numpy as np

from .._errors import BadArgumentError, BadTensorError, quote
from .change import Array
from .numpy import NumpySlot, to_numpy
from .slot import Slot, is_dtensor, shard_of
from .trees import flat, from_jax, is_jax


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


class Pipeline(Protocol):
    @property
    def components(self) -> Mapping[str, Any]: ...


Weights = Module | Pipeline | Mapping[str, Any]
"""A `torch.nn.Module`, a Diffusers pipeline, or a dict of torch, NumPy or JAX arrays, which may be nested."""
Pairs = Iterable[tuple[str, Any]]
Framework = Literal["torch", "numpy"]


@cache
def _torch(name: str = "torch") -> Any:
    """An import statement in a function takes longer than most of what is done with each tensor."""
    return import_module(f".{name}", __package__)


def _is_torch(value: object, kind: str = "Tensor") -> bool:
    # Whoever has a torch tensor has imported torch, and no one else should pay for that import.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module if kind == "Module" else torch.Tensor)


def is_pipeline(weights: object) -> bool:
    return any(each.__name__ == "DiffusionPipeline" for each in type(weights).__mro__)


def is_mapping(weights: object) -> bool:
    return not _is_torch(weights, "Module") and not is_pipeline(weights)


def _modules_of(weights: Any) -> dict[str, Any]:
    if not is_pipeline(weights):
        return {"": weights}
    return {f"{name}.": each for name, each in weights.components.items() if _is_torch(each, "Module")}


def submodules(weights: Any) -> list[Any]:
    return [] if is_mapping(weights) else [each for top in _modules_of(weights).values() for each in top.modules()]


def uses_fsdp(weights: Any) -> bool:
    """FSDP2, whose modules hold whole parameters at times."""
    kinds = set(map(type, submodules(weights))) if "torch.distributed" in sys.modules else ()
    return any(base.__name__ == "FSDPModule" for kind in kinds for base in kind.__mro__)


def is_sharded(weights: Any) -> bool:
    """It checks no tensor, so that a rank with a wrong one still meets the others, and all hear of it."""
    distributed = sys.modules.get("torch.distributed")
    if not distributed or not distributed.is_available() or not distributed.is_initialized():
        return False
    if uses_fsdp(weights) or any(is_dtensor(each) for held in holders_of(weights) for each in held.values()):
        return True
    return bool(_torch("partitioned").is_partitioned(submodules(weights)))


def tensors_of(weights: Weights, writing: bool) -> dict[str, Any]:
    if not is_mapping(weights):
        from .modules import module_tensors

        modules = _modules_of(weights).items()
        return {path + name: tensor for path, each in modules for name, tensor in module_tensors(each, writing).items()}
    if not isinstance(weights, Mapping):
        raise BadArgumentError(f"Give a torch module or a dict of tensors, not a {type(weights).__name__}.")
    tensors: dict[str, Any] = {}
    for name, value in flat(weights).items():
        if not isinstance(name, str) or name == "__metadata__":
            raise BadTensorError(f"{quote(name)} cannot name a tensor. Use text, other than '__metadata__'.")
        if isinstance(value, np.ndarray) or is_jax(value):
            tensors[name] = value
        elif _is_torch(value) or (name.endswith("_extra_state") and sys.modules.get("torch")):
            tensors |= _torch("modules").plain_tensors(name, value)
        elif isinstance(value, np.generic) and not writing:
            tensors[name] = np.asarray(value)
        elif not (name.endswith("_extra_state") or ("." in name and (value is None or isinstance(value, io.BytesIO)))):
            raise BadTensorError(f"{quote(name)} is a {type(value).__name__}. Give a torch, NumPy or JAX array.")
    return tensors


def _checked(pair: object) -> tuple[str, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise BadArgumentError(f"Give pairs of a name and a tensor, as from items(), not a {type(pair).__name__}.")
    return pair[0], pair[1]


def as_given(weights: Any) -> Any:
    """Pairs become an iterator, or if they begin with a DTensor a dict, which holds only shards."""
    is_iterable = isinstance(weights, Iterable) and not isinstance(weights, Mapping | str | bytes)
    if not is_iterable or not is_mapping(weights) or hasattr(weights, "shape"):
        return weights
    pairs = map(_checked, weights)
    first = list(islice(pairs, 1))
    if not first or is_dtensor(first[0][1]):
        return dict(chain(first, pairs))
    # Popped, so that nothing here keeps the first tensor once it is compared.
    return chain((first.pop() for _ in range(1)), pairs)


def slot_of(name: str, tensor: Any) -> Slot:
    if isinstance(tensor, np.ndarray):
        return NumpySlot(name, tensor)
    if is_jax(tensor):
        # Those that share memory are equal for now, and not tied.
        unshared: Slot = NumpySlot(name, from_jax(name, tensor))
        unshared.memory = name
        return unshared
    if is_dtensor(tensor):
        from .dtensor import ShardSlot

        return ShardSlot.of(name, tensor)
    slot: Slot = _torch().TorchSlot(name, tensor)
    return slot


def holders_of(weights: Any) -> list[Mapping[str, Any]]:
    """The dicts in which the tensors are kept."""
    held = [holder for each in submodules(weights) for holder in (each._parameters, each._buffers)]
    return [flat(weights)] if isinstance(weights, Mapping) and is_mapping(weights) else held


def address_of(value: Any) -> int:
    """0 for what is no tensor, or has no memory."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data if value.size else 0
    try:
        shard = shard_of(value)
        return int(shard.data_ptr()) if shard is value or shard.numel() else 0
    except (AttributeError, RuntimeError):
        return 0


def synchronize(devices: Iterable[Hashable]) -> None:
    """Waits for all the work that is queued on slots' devices."""
    for device in set(devices) - {None}:
        _torch().synchronize(device)


def forget_casts() -> None:
    """Under autocast, a thread keeps its casts of parameters until it leaves the outermost block."""
    if torch := sys.modules.get("torch"):
        torch.clear_autocast_cache()


def tensor_maker(framework: Framework | None) -> Callable[[str, Array], Any]:
    if framework not in (None, "torch", "numpy"):
        raise BadArgumentError(f"The framework is 'torch' or 'numpy', not {quote(framework)}.")
    is_numpy = framework == "numpy" or (framework is None and not sys.modules.get("torch"))
    return to_numpy if is_numpy else _torch().to_torch
