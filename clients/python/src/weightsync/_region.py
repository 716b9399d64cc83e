"""Which elements of a tensor one rank has."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import numpy as np

from ._slot import Array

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

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(map(length_of, self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.local_shape)

    def rows(self, low: int, high: int) -> tuple["Region", slice]:
        """Its part of some rows, as if they were the whole, and where that lies among its own elements."""
        runs, before = clip(self.axes[0], low, high)
        part = Region((high - low, *self.shape[1:]), (runs, *self.axes[1:]))
        start = before * math.prod(self.local_shape[1:])
        return part, slice(start, start + part.size)

    def take(self, whole: Array) -> Array:
        """Both are flat."""
        if (start := self._start()) is not None:
            return whole[start : start + self.size]
        local = np.empty(self.local_shape, whole.dtype)
        for outer, inner in self._boxes():
            local[inner] = whole.reshape(self.shape)[outer]
        return local.reshape(-1)

    def put(self, whole: Array, local: Array) -> None:
        for outer, inner in self._boxes():
            whole.reshape(self.shape)[outer] = local.reshape(self.local_shape)[inner]

    def to_whole(self, indices: Array) -> Array:
        indices = indices.astype(np.int64)
        if (start := self._start()) is not None:
            return indices + start
        places = []
        for runs, local in zip(self.axes, np.unravel_index(indices, self.local_shape), strict=True):
            starts, _, befores = np.array(list(_placed(runs))).T
            places.append(local + (starts - befores)[np.searchsorted(befores, local, "right") - 1])
        return np.asarray(np.ravel_multi_index(places, self.shape))

    def to_local(self, indices: Array) -> tuple[Array, Array]:
        """Which of the whole's elements it has, as a mask, and where it keeps those."""
        indices = indices.astype(np.int64)
        if (start := self._start()) is not None:
            mine = (indices >= start) & (indices < start + self.size)
            return mine, indices[mine] - start
        mine, places = np.ones(len(indices), bool), []
        for runs, place in zip(self.axes, np.unravel_index(indices, self.shape), strict=True):
            starts, stops, befores = np.array(list(_placed(runs))).T
            run = np.searchsorted(starts, place, "right") - 1
            mine &= (run >= 0) & (place < stops[run])
            places.append(place - (starts - befores)[run])
        return mine, np.asarray(np.ravel_multi_index([place[mine] for place in places], self.local_shape))

    def _start(self) -> int | None:
        """Where it begins, if it lies in one piece."""
        if not self.size:
            return 0
        if len(self.axes[0]) > 1 or self.local_shape[1:] != self.shape[1:]:
            return None
        return self.axes[0][0][0] * math.prod(self.shape[1:])

    def _boxes(self) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        for box in product(*map(_placed, self.axes)):
            yield (
                tuple(slice(start, stop) for start, stop, _ in box),
                tuple(slice(at, at + stop - start) for start, stop, at in box),
            )


def tile(regions: Collection[Region], shape: tuple[int, ...]) -> bool:
    """Whether regions that all differ, and are not empty, have each element once."""
    for axis in range(len(shape)):
        runs = sorted(run for runs in {region.axes[axis] for region in regions} for run in runs)
        if any(before[1] > after[0] for before, after in pairwise(runs)):
            return False
    return sum(region.size for region in regions) == math.prod(shape)


def row_windows(shape: tuple[int, ...], count: int) -> Iterator[tuple[int, int]]:
    """Cuts the first axis into about so many ranges. None is less than a row."""
    rows = shape[0] if shape else 1
    step = max(1, -(-rows // max(1, count)))
    return ((low, min(rows, low + step)) for low in range(0, rows, step))


def index_dtype(size: int) -> str:
    return "<u4" if size <= 2**32 else "<i8"
