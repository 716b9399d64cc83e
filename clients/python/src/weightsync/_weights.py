"""What callers hand in as weights, and what they get back."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

import numpy as np

from ._errors import BadArgumentError, BadTensorError, quote
from ._numpy import NumpySlot, to_numpy
from ._slot import Change, Slot


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


Weights = Module | Mapping[str, Any]
"""A `torch.nn.Module`, or a mapping of names to torch tensors or NumPy arrays."""
Framework = Literal["torch", "numpy"]


def slots_of(weights: Weights, *, writing: bool) -> dict[str, Slot]:
    # Whoever has a torch tensor has imported torch, and no one else should pay for that import.
    torch = sys.modules.get("torch")
    if torch and isinstance(weights, torch.nn.Module):
        from ._torch import module_tensors

        weights = module_tensors(weights, writing)
    if not isinstance(weights, Mapping):
        raise BadArgumentError(f"Give a torch module or a dict of tensors, not a {type(weights).__name__}.")
    slots: dict[str, Slot] = {}
    for name, value in weights.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise BadTensorError(f"{quote(name)} cannot name a tensor. Use text, other than '__metadata__'.")
        if torch and isinstance(value, torch.Tensor):
            from ._torch import TorchSlot

            slots[name] = TorchSlot(name, value)
        elif isinstance(value, np.ndarray) or (isinstance(value, np.generic) and not writing):
            slots[name] = NumpySlot(name, np.asarray(value))
        else:
            raise BadTensorError(f"{quote(name)} is a {type(value).__name__}. Give a torch tensor or a NumPy array.")
    return slots


def tensor_maker(framework: Framework | None) -> Callable[[Change], Any]:
    if framework not in (None, "torch", "numpy"):
        raise BadArgumentError(f"The framework is 'torch' or 'numpy', not {quote(framework)}.")
    if framework == "numpy" or (framework is None and not sys.modules.get("torch")):
        return to_numpy
    from ._torch import to_torch

    return to_torch
