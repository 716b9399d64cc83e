"""Where an engine keeps each element of a checkpoint, so that a patch can be written straight there.

It is learnt by watching the engine's own loader, and so covers fused layers and tensor-parallel shards.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._errors import quote
from .._tensors.change import Array, Change
from .._tensors.torch import as_bits, to_torch

Tensors = Mapping[str, torch.Tensor]

_SAMPLES = 8
"""Along each dimension."""


class NotInPlace(Exception):
    """The engine does not hold the checkpoint's elements as they are."""


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


class Place(NamedTuple):
    """A view of one of the engine's tensors, which holds a view of the checkpoint's tensor `name`."""

    target: torch.Tensor
    name: str
    strides: tuple[int, ...]
    offset: int

    def source(self, tensors: Tensors) -> torch.Tensor:
        return tensors[self.name].as_strided(self.target.shape, self.strides, self.offset)

    def locate(self, patch: Change) -> tuple[Array, Array]:
        """Its part of a patch: positions in the target's storage, and their bits."""
        rest, bits = np.asarray(patch.indices, np.int64) - self.offset, patch.bits
        if self.strides == (1,) == self.target.stride():
            low, high = rest.searchsorted([0, len(self.target)])
            return rest[low:high] + self.target.storage_offset(), bits[low:high]
        positions, is_inside = np.full(len(rest), self.target.storage_offset()), rest >= 0
        for stride, size, step in sorted(zip(self.strides, self.target.shape, self.target.stride()), reverse=True):
            if size > 1:
                coordinate, rest = np.divmod(rest, stride)
                is_inside &= coordinate < size
                positions += coordinate * step
        is_inside &= rest == 0
        return positions[is_inside], bits[is_inside]

    def holds(self, tensors: Tensors, samples: int | None) -> bool:
        some = tuple(slice(None, None, max(1, size // (samples or size))) for size in self.target.shape)
        return bool(torch.equal(as_bits(self.target[some]), as_bits(self.source(tensors)[some].to(self.target))))


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    """Notes the loader's copies, and lets it write nothing."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.places: list[Place] = []
        self._tensors, self._names = tensors, {_storage(each): name for name, each in tensors.items() if each.numel()}

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.copy_.default:
            if args[0].numel():
                self._note(*args[:2])
            return args[0]
        if operation.overloadpacket in (torch.ops.aten.fill_, torch.ops.aten.zero_):
            return args[0]
        given = [_storage(each) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if operation._schema.is_mutable or not (operation.is_view or self._names.keys().isdisjoint(given)):
            raise NotInPlace(f"Its loader computes with the weights, by {operation}.")
        return operation(*args, **kwargs or {})

    def _note(self, target: torch.Tensor, source: torch.Tensor) -> None:
        name = self._names.get(_storage(source))
        if not name or source.dtype != self._tensors[name].dtype or source.shape != target.shape:
            raise NotInPlace("Its loader copies what is no part of a tensor of the checkpoint.")
        if source.is_contiguous() and target.is_contiguous():
            source, target = source.view(-1), target.view(-1)
        self.places.append(Place(target, name, source.stride(), source.storage_offset()))


class Places:
    def __init__(self, tensors: Tensors, load: Callable[[], object]) -> None:
        """`load` gives those tensors to the engine's loader. Its weights stay as they are."""
        with torch.no_grad(), _Watch(tensors) as watch:
            load()
        self.by_name: dict[str, list[Place]] = defaultdict(list)
        self.by_storage: dict[int, list[Place]] = defaultdict(list)
        for place in watch.places:
            self.by_name[place.name].append(place)
            self.by_storage[_storage(place.target)].append(place)

    def prove(self, model: torch.nn.Module, tensors: Tensors) -> None:
        """After a whole reload. What the engine has repacked, moved or derived is found by comparing every bit."""
        parameters = {_storage(each): name for name, each in model.named_parameters()}
        if unplaced := [name for storage, name in parameters.items() if storage not in self.by_storage]:
            raise NotInPlace(f"It makes {quote(unplaced[0])} itself.")
        live = {*parameters, *map(_storage, model.buffers())}
        for storage, places in self.by_storage.items():
            if storage not in live or not all(place.holds(tensors, None) for place in places):
                raise NotInPlace(f"It repacks {quote(places[0].name)}.")


class Scatter:
    """A patch in the engine's own coordinates. Only `write` touches the engine's tensors or their device."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._whole: list[Place] = []
        self._parts: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def add(self, name: str, patch: Change | None) -> None:
        for place in self._places.by_name.get(name, ()):
            if patch is None:
                self._whole.append(place)
                continue
            positions, bits = place.locate(patch)
            is_short = place.target.untyped_storage().nbytes() < 2**31
            values = as_bits(to_torch(patch.dtype, bits).to(place.target.dtype))
            self._parts[_storage(place.target)].append(
                (torch.from_numpy(positions.astype("i4" if is_short else "i8")), values)
            )

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def write(self, tensors: Tensors) -> None:
        """`tensors` are the version's. A sample of each parameter tells if something else has replaced the weights."""
        for place in self._whole:
            place.target.copy_(place.source(tensors))
        for storage, parts in self._parts.items():
            target = as_bits(self._places.by_storage[storage][0].target)
            flat = target.as_strided([target.untyped_storage().nbytes() // target.element_size()], [1], 0)
            positions, values = (torch.cat(each).to(flat.device) for each in zip(*parts))
            flat.scatter_(0, positions.long(), values)
        for place, *_ in self._places.by_storage.values():
            if not place.holds(tensors, _SAMPLES):
                raise NotInPlace(f"{quote(place.name)} did not hold the version before.")
