"""State that a module derives from its weights, which a write in place would leave stale."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .quantized import install
from .weights import address_of

_LOADERS = ("load_state_dict", "_load_from_state_dict")
_ONLY_RENAME = ("torch", "transformers", "bitsandbytes")
"""Their hooks for loading derive nothing."""


def _has_loader(module: Any) -> bool:
    hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    steps = (*(getattr(hook, "hook", hook) for hook in hooks), *(getattr(type(module), name) for name in _LOADERS))
    return any(str(getattr(step, "__module__", "")).partition(".")[0] not in _ONLY_RENAME for step in steps)


def _has_mode(module: Any) -> bool:
    """Some classes train a model in `train`."""
    train = type(module).train
    return train is not torch.nn.Module.train and "mode" in inspect.signature(train).parameters


def _rescale(module: Any, is_serving: bool) -> None:
    training, module.training = module.training, not is_serving
    module._rescale_layers()
    module.training = training


def to_saved_form(modules: Iterable[Any], used: list[Mapping[str, Any]]) -> list[Any]:
    """Undoes what serving did to the tensors in use. RWKV divides some in place, and such modules are returned."""
    tensors = [tensor for each in used for tensor in each.values()]
    install(tensors)
    served = (each for each in modules if vars(each).get("layers_are_rescaled"))
    rescaled = [each for each in served if any(each.blocks[-1].attention.output.weight is one for one in tensors)]
    for module in rescaled:
        _rescale(module, False)
    return rescaled


class Derived:
    """Finds once, among the modules that hold the tensors in use, those that need more than a write."""

    def __init__(self, modules: list[Any], used: Iterable[Mapping[str, Any]]) -> None:
        addresses = {address_of(tensor) for each in used for tensor in each.values()}

        def is_written(module: Any) -> bool:
            return any(address_of(each) in addresses for each in (*module.parameters(), *module.buffers()))

        loaders = [module for module in modules if _has_loader(module) and is_written(module)]
        inner = {id(each) for module in loaders for each in module.modules() if each is not module}
        self._loaders = [module for module in loaders if id(module) not in inner]
        self._moded = [module for module in modules if _has_mode(module)]
        self._rescalable = [module for module in modules if "layers_are_rescaled" in vars(module)]
        self._rescaled: list[Any] = []

    def before_write(self, used: list[Mapping[str, Any]]) -> None:
        self._rescaled += to_saved_form(self._rescalable, used)

    def refresh(self, used: list[Mapping[str, Any]]) -> None:
        """Once the tensors are known to hold the version."""
        install(tensor for each in used for tensor in each.values())
        for module in self._loaders:
            state = module.state_dict(keep_vars=True)
            is_inference = any(torch.is_tensor(each) and each.is_inference() for each in state.values())
            with torch.inference_mode(is_inference), torch.no_grad():
                module.load_state_dict(state)
        for module in self._moded:
            # A cache for serving, as LeViT's of its biases, is dropped on entering training.
            kept = [value for name, value in vars(module).items() if name not in ("_parameters", "_buffers")]
            kept += [module._buffers.get(name) for name in module._non_persistent_buffers_set]
            if not module.training and any(map(torch.is_tensor, tree_leaves(kept))):
                modes = [(each, each.training) for each in module.modules()]
                module.train(True), module.train(False)
                for each, training in modes:
                    each.training = training
        while self._rescaled:
            _rescale(self._rescaled.pop(), True)
