"""Tensors that a library fuses, splits or permutes on loading, seen as they are in the file.

The library's own conversion is run once on the elements' numbers, which shows where each element goes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._tensors.change import Change
from .._tensors.dtensor import ShardSlot, not_in_place
from .._tensors.slot import CHUNK_ELEMENTS, Bits, Slot, is_dtensor
from .._tensors.torch import TorchSlot, as_bits
from .part import Route, Shapes, Tensors


class _ScatteredSlot(Slot):
    """`places` has, for each element, its place in all of `tensors` laid end to end."""

    def __init__(self, name: str, places: torch.Tensor, tensors: list[torch.Tensor]) -> None:
        if any(map(is_dtensor, tensors)):
            raise not_in_place(name)
        self._places = places.reshape(-1)
        self._tensors = [tensor.detach() for tensor in tensors]
        self._slots = [TorchSlot(name, tensor) for tensor in tensors]
        self.name, self.shape = name, tuple(places.shape)
        self.dtype, self.device = self._slots[0].dtype, self._slots[0].device
        self.memory = (places.data_ptr(), *(slot.memory for slot in self._slots))

    def converts(self, dtype: str) -> bool:
        return all(slot.dtype == self.dtype and slot.converts(dtype) for slot in self._slots)

    def read(self, dtype: str, start: int, stop: int) -> Bits:
        first = self._tensors[0]
        bits = as_bits(first).new_empty(stop - start)
        for tensor, (mine, within) in zip(self._tensors, self._split(self._places[start:stop]), strict=True):
            bits[mine.to(first.device)] = as_bits(tensor).take(within.to(tensor.device)).to(first.device)
        return TorchSlot(self.name, bits.view(first.dtype)).read(dtype, 0, stop - start)

    def check(self, changes: Sequence[Change]) -> None:
        for slot in self._slots:
            slot.check(changes)

    def write(self, changes: Sequence[Change]) -> None:
        for change in changes:
            places = self._places[change.start : change.stop]
            if change.indices is not None:
                places = places[torch.from_numpy(change.indices.astype(np.int64))]
            for slot, (mine, within) in zip(self._slots, self._split(places), strict=True):
                slot.write([Change(change.dtype, 0, math.prod(slot.shape), change.bits[mine.numpy()], within.numpy())])

    def _split(self, places: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        start = 0
        for tensor in self._tensors:
            mine = (places >= start) & (places < start + tensor.numel())
            yield mine, (places[mine] - start).long()
            start += tensor.numel()


def _strided_places(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    places = torch.tensor(offset)
    for size, stride in zip(shape, strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size) * stride
    return places


def _strided_slot(name: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, tensors: list[Any]) -> Slot:
    if is_dtensor(tensors[0]):
        return ShardSlot.of(name, tensors[0]).view(shape, strides, offset)
    tensor = tensors[0].detach()
    if not tensor.is_contiguous():
        return _ScatteredSlot(name, _strided_places(shape, strides, offset), tensors)
    return TorchSlot(name, tensor.as_strided(shape, strides, tensor.storage_offset() + offset))


class Tracer:
    """Tables of places are shared between layers that are arranged alike."""

    def __init__(self) -> None:
        self._tables: list[torch.Tensor] = []

    def trace(self, sources: Shapes, targets: Shapes, convert: Callable[[Tensors], Tensors]) -> dict[str, Route]:
        """Raises ValueError unless `convert` puts each element of `sources` in one place of some `targets`."""
        sizes = [math.prod(shape) for shape in sources.values()]
        total = sum(sizes)
        numbers = torch.arange(total, dtype=torch.int32 if total < 2**31 else torch.int64)
        results = convert({name: run.view(sources[name]) for name, run in zip(sources, numbers.split(sizes))})
        for name, result in results.items():
            if name not in targets or tuple(result.shape) != targets[name]:
                raise ValueError(f"it would make {name} {list(result.shape)}, not {list(targets.get(name, ()))}")
            if result.dtype != numbers.dtype or not 0 <= result.min() <= result.max() < total:
                raise ValueError("its values are computed on loading")
        places = torch.full_like(numbers, -1)
        spans: dict[str, tuple[int, int]] = {}
        end = 0
        for name, result in results.items():
            spans[name] = (end, end + result.numel())
            for run in result.reshape(-1).split(CHUNK_ELEMENTS):
                places[run.long()] = torch.arange(end, end + len(run), dtype=places.dtype)
                end += len(run)
        if end != total or places.min() < 0:
            raise ValueError("some of its values are dropped or repeated on loading")
        runs = zip(sources, places.split(sizes), strict=True)
        return {name: self._route(name, run.view(sources[name]), spans) for name, run in runs}

    def _route(self, name: str, places: torch.Tensor, spans: dict[str, tuple[int, int]]) -> Route:
        low, high = int(places.min()), int(places.max())
        names = tuple(target for target, (start, end) in spans.items() if start <= high and low < end)
        places = places - spans[names[0]][0]
        shape, offset = tuple(places.shape), int(places.reshape(-1)[0])
        strides = tuple(
            int(places.select(axis, 1).reshape(-1)[0]) - offset if size > 1 else 1 for axis, size in enumerate(shape)
        )
        is_view = len(names) == 1 and all(stride > 0 for stride in strides)
        if is_view and bool((places == _strided_places(shape, strides, offset)).all()):
            return Route(names, partial(_strided_slot, name, shape, strides, offset))
        table = next((table for table in self._tables if torch.equal(table, places)), places)
        if table is places:
            self._tables.append(table)
        return Route(names, partial(_ScatteredSlot, name, table))
