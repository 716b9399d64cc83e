"""Tensors that are saved in one file, and how their names there relate to their names in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._tensors.names import pair_names
from .._tensors.slot import Slot
from .._tensors.weights import slot_of
from .settings import Check

Shapes = Mapping[str, tuple[int, ...]]
Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class Route:
    """From one of a file's tensors to those of the part that hold its values."""

    names: tuple[str, ...]
    arrange: Callable[[list[Any]], Slot] | None = None

    def slot(self, tensors: Tensors) -> Slot:
        if self.arrange:
            return self.arrange([tensors[name] for name in self.names])
        return slot_of(self.names[0], tensors[self.names[0]])


@dataclass
class Match:
    routes: dict[str, Route]
    ignored: set[str] = field(default_factory=set)
    """The file's tensors that the library drops on loading, such as old buffers."""
    spare: set[str] = field(default_factory=set)
    """The file's tensors that belong to a head which the part does not have."""
    optional: set[str] = field(default_factory=set)
    """The part's tensors that a file need not have."""


class Part:
    """As it stands, for tensors whose names are the same in a file. Each library has a subclass."""

    weights_name = "model.safetensors"
    adapter: str | None = None

    def __init__(self, read: Callable[[bool], Tensors], folder: str = "") -> None:
        self.tensors = read
        """Takes whether they are to be written. Looked up each time, because `module.to()` replaces the memory."""
        self.folder = folder

    def saved(self, tensors: Tensors) -> Shapes:
        """What its library would save."""
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def match(self, shapes: Shapes, tensors: Tensors) -> Match:
        routes = {theirs: Route((ours,)) for theirs, ours in pair_names(shapes, tensors).items()}
        return Match(routes, optional={name for name in tensors if name.endswith("num_batches_tracked")})

    def own(self, writing: bool) -> Tensors:
        """Those that travel whatever the model has."""
        return self.tensors(writing)

    def checked(self, used: Tensors, writing: bool) -> Tensors:
        """For a part with tensors that may not travel, which `tensors` therefore leaves unchecked."""
        return used

    def trained_elsewhere(self, sent: Tensors) -> list[str]:
        """Trainable parameters that its file does not cover."""
        return []

    def save_config(self, folder: Path) -> None:
        """Writes what its library needs beside the weights."""

    def settings(self) -> tuple[object, object] | None:
        """Its model, and what changes whenever what `save_config` writes does. None if that cannot be told."""
        return None

    def checks(self, used: Tensors) -> list[Check]:
        """Of the files beside its weights. It does not use a device."""
        return []
