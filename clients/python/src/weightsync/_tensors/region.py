"""Which elements of a tensor one rank has."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from .change import Array, Change

Runs = tuple[tuple[int, int], ...]
"""Places along one axis: ranges that ascend, and neither touch nor are empty."""


def length_of(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def joined(runs: Runs) -> Runs:
    result: list[tuple[int, int]] = []
    for start, stop in runs:
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], stop)
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def _placed(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run, and how many places come before it."""
    befores = accumulate((stop - start for start, stop in runs), initial=0)
    return ((start, stop, before) for (start, stop), before in zip(runs, befores))


def chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts: all of one size until the places run out."""
    size = -(-length_of(runs) // count)
    low, high = index * size, (index + 1) * size
    return joined(tuple((start + max(low - at, 0), min(stop, start + high - at)) for start, stop, at in _placed(runs)))


def clip(runs: Runs, low: int, high: int) -> tuple[Runs, int]:
    """The places in a range, counted from its start, and how many come before it."""
    inside = joined(tuple((max(start, low) - low, min(stop, high) - low) for start, stop in runs))
    return inside, sum(min(stop, low) - start for start, stop in runs if start < low)


@dataclass(frozen=True)
class Region:
    """Every combination of some places on each axis. A scalar counts as a vector of one.

    The rank keeps them side by side, so its own row-major order is also theirs in the whole.
    """

    shape: tuple[int, ...]
    """Of the whole."""
    axes: tuple[Runs, ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Region":
        return Region(shape or (1,), tuple(joined(((0, size),)) for size in shape or (1,)))

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(map(length_of, self.axes))

    @cached_property
    def size(self) -> int:
        return math.prod(self.local_shape)

    @cached_property
    def first(self) -> int | None:
        """Where it begins, if it lies in one piece."""
        if not self.size:
            return 0
        if len(self.axes[0]) > 1 or self.local_shape[1:] != self.shape[1:]:
            return None
        return self.axes[0][0][0] * math.prod(self.shape[1:])

    @property
    def extent(self) -> tuple[int, int]:
        """A range of the whole that has all of it."""
        row = math.prod(self.shape[1:])
        return (self.axes[0][0][0] * row, self.axes[0][-1][1] * row) if self.size else (0, 0)

    def before(self, place: int) -> int:
        """How many of its elements come before a place in the whole."""
        if self.first is not None:
            return min(max(place - self.first, 0), self.size)
        return sum(part.size for _, part in self._slabs(0, place))

    def put(self, whole: Any, local: Any, start: int) -> None:
        """Into a range of the whole from `start`, its own elements of that range. Both are flat, on any device."""
        for outer, inner in self._boxes(whole, local, start):
            outer[...] = inner

    def to_local(self, change: Change) -> Change:
        """Its part of a change to the whole, which shares no memory with the other parts."""
        low, high = self.before(change.start), self.before(change.stop)
        if high - low == change.stop - change.start:
            return change._replace(start=low, stop=high)
        if change.indices is None:
            bits = np.empty(high - low, change.bits.dtype)
            for outer, inner in self._boxes(change.bits, bits, change.start):
                inner[...] = outer
            return Change(change.dtype, low, high, bits)
        if self.first is not None:
            part = change.within(self.first + low, self.first + high)
            return Change(change.dtype, low, high, part.bits.copy(), np.array(part.indices))
        mine, places = np.ones(len(change.indices), bool), []
        whole = np.unravel_index(change.indices.astype(np.int64) + change.start, self.shape)
        for runs, place in zip(self.axes, whole, strict=True):
            starts, stops, befores = np.array(list(_placed(runs))).T
            run = np.searchsorted(starts, place, "right") - 1
            mine &= (run >= 0) & (place < stops[run])
            places.append(place - (starts - befores)[run])
        indices = np.ravel_multi_index([place[mine] for place in places], self.local_shape) - low
        return Change(change.dtype, low, high, change.bits[mine], np.asarray(indices, np.uint32))

    def to_whole(self, patch: Change, start: int, stop: int) -> Change:
        """A patch to its own elements, as one to the range of the whole in which they lie."""
        assert patch.indices is not None
        if self.first is not None:
            return patch._replace(start=patch.start + self.first, stop=patch.stop + self.first)
        places, own = [], np.unravel_index(patch.indices.astype(np.int64) + patch.start, self.local_shape)
        for runs, local in zip(self.axes, own, strict=True):
            starts, _, befores = np.array(list(_placed(runs))).T
            places.append(local + (starts - befores)[np.searchsorted(befores, local, "right") - 1])
        indices: Array = np.asarray(np.ravel_multi_index(places, self.shape) - start, np.uint32)
        return Change(patch.dtype, start, stop, patch.bits, indices)

    def _slabs(self, start: int, stop: int) -> Iterator[tuple[int, "Region"]]:
        """Cuts a range of the whole into runs of full rows: where each begins, and its part, as if that were all."""
        row = math.prod(self.shape[1:])
        while start < stop:
            low, rest = divmod(start, row)
            high = low if rest else stop // row
            end = high * row if high > low else min(stop, (low + 1) * row)
            if high > low:
                yield start, Region((high - low, *self.shape[1:]), (clip(self.axes[0], low, high)[0], *self.axes[1:]))
            elif clip(self.axes[0], low, low + 1)[0]:
                inner = Region(self.shape[1:], self.axes[1:])._slabs(rest, end - low * row)
                yield from ((low * row + at, part) for at, part in inner)
            start = end

    def _boxes(self, whole: Any, local: Any, start: int) -> Iterator[tuple[Any, Any]]:
        """Views of the same elements in both."""
        for at, part in self._slabs(start, start + len(whole)):
            outer = whole[at - start : at - start + math.prod(part.shape)].reshape(part.shape)
            inner, local = local[: part.size].reshape(part.local_shape), local[part.size :]
            for box in product(*map(_placed, part.axes)):
                yield (
                    outer[tuple(slice(low, high) for low, high, _ in box)],
                    inner[tuple(slice(before, before + high - low) for low, high, before in box)],
                )


def tile(regions: Collection[Region], shape: tuple[int, ...]) -> bool:
    """Whether regions that all differ, and are not empty, have each element once."""
    for axis in range(len(shape)):
        runs = sorted(run for runs in {region.axes[axis] for region in regions} for run in runs)
        if any(before[1] > after[0] for before, after in pairwise(runs)):
            return False
    return sum(region.size for region in regions) == math.prod(shape)
