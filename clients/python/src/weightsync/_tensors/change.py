"""New values for a range of a tensor: what a comparison finds, a frame carries and a follower writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Change(NamedTuple):
    """For the elements from `start` to `stop`, in row-major order: all of them, or as a patch those at `indices`."""

    dtype: str
    start: int
    stop: int
    bits: Array
    """Flat signed integers as wide as `dtype`, so that nothing on the way can alter a NaN."""
    indices: Array | None = None
    """They ascend, and count from `start`."""

    def within(self, start: int, stop: int) -> "Change":
        """Its part of a range."""
        if start <= self.start and self.stop <= stop:
            return self
        start = min(max(start, self.start), self.stop)
        stop = max(min(stop, self.stop), start)
        low, high = start - self.start, stop - self.start
        if self.indices is None:
            return Change(self.dtype, start, stop, self.bits[low:high])
        # Bounds of another dtype would have all of the indices converted.
        first, last = self.indices.searchsorted(np.array([low, high], self.indices.dtype))
        return Change(self.dtype, start, stop, self.bits[first:last], self.indices[first:last] - low)


def merged(changes: Sequence[Change], start: int, stop: int) -> Change:
    """One patch for a range, from changes inside it, in their order."""
    first = changes[0]
    if len(changes) == 1 and first.indices is not None and first.start == start:
        return first._replace(stop=stop)
    count, end = sum(len(change.bits) for change in changes), 0
    indices, bits = np.empty(count, "u4" if stop - start < 2**32 else "i8"), np.empty(count, first.bits.dtype)
    for change in changes:
        at, end = end, end + len(change.bits)
        own = np.arange(end - at) if change.indices is None else change.indices
        np.add(own, change.start - start, out=indices[at:end], dtype=indices.dtype, casting="unsafe")
        bits[at:end] = change.bits
    return Change(first.dtype, start, stop, bits, indices)


def is_sparse(count: Any, elements: Any, width: int) -> Any:
    """Whether so many changes had better go as a patch: if that takes at most half the bytes."""
    return 2 * count * (4 + width) <= elements * width
