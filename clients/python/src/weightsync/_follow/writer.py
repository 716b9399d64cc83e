"""Writes changes into the caller's tensors, and sums what those then really hold."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter

from .._patches.sums import Sums, source_of, sums_of
from .._tensors.change import Array, Change
from .._tensors.slot import Bits, Slot

Job = tuple[Slot, str, Sequence[Change]]
"""A tensor, the version's dtype for it, and its changes in order."""


def is_lossy(slot: Slot, dtype: str) -> bool:
    """Whether the version's bits cannot be read back from it."""
    return not slot.holds_bits(dtype) and (dtype, slot.dtype) != ("BF16", "F32")


def _read_back(slot: Slot, dtype: str, start: int, stop: int) -> Bits:
    if slot.holds_bits(dtype):
        return slot.read(dtype, start, stop)
    # A cast would round away a change to the lower half. Here it turns the element into a NaN.
    wide = slot.read("F32", start, stop)
    high, low = (each.astype("i2") if slot.device is None else each.short() for each in (wide >> 16, wide))
    high[low != 0] = -1
    return high


def _write_and_read(slot: Slot, dtype: str, changes: Sequence[Change], start: int, stop: int) -> Bits:
    first, last = (bisect_right(changes, at, key=attrgetter("stop")) for at in (start, stop))
    if due := [each.within(start, stop) for each in changes[first : last + 1] if each.start < stop]:
        slot.write(due)
    return _read_back(slot, dtype, start, stop)


def _replaces_all(job: Job) -> bool:
    return sum(len(each.bits) for each in job[2] if each.indices is None) == math.prod(job[0].local.shape)


def _own_sums(jobs: Mapping[str, Job]) -> Sums:
    return sums_of([source_of(name, slot.local, slot.dtype) for name, (slot, _, _) in jobs.items()])


class Writer:
    """A tensor that lacks the version's bits is checked by a chain: it came whole, and only its patches changed it."""

    def __init__(self) -> None:
        self._left: dict[str, tuple[str, bytes]] = {}
        """The dtype and the sums of each of those, as the last write left it."""

    def write(self, jobs: Mapping[str, Job]) -> dict[str, Array | bool]:
        """Returns each tensor's sums, or for one of those, whether its chain holds."""
        lossy = {name: job for name, job in jobs.items() if is_lossy(job[0], job[1])}
        patched = {name: job for name, job in lossy.items() if not _replaces_all(job)}
        before, left, self._left = _own_sums(patched), self._left, {}
        broken = {name for name, job in patched.items() if left.get(name) != (job[0].dtype, before[name].tobytes())}
        # Where tensors overlap, a later write could undo what has been summed.
        ranges = sorted(slot.addresses for slot, _, _ in jobs.values() if slot.addresses)
        are_apart = all(one[1] <= other[0] for one, other in pairwise(ranges))
        sources = []
        for name, (slot, dtype, changes) in jobs.items():
            if slot.addresses and are_apart and name not in lossy:
                # Each span is summed as soon as it is written, while it is in the cache.
                sources.append(source_of(name, slot, dtype, partial(_write_and_read, slot, dtype, changes)))
                continue
            if changes:
                slot.write(changes)
            if name not in lossy:
                sources.append(source_of(name, slot, dtype, partial(_read_back, slot, dtype)))
        sums = sums_of(sources)
        after = before | _own_sums({name: job for name, job in lossy.items() if job[2] or name not in before})
        self._left = {name: (job[0].dtype, after[name].tobytes()) for name, job in lossy.items() if name not in broken}
        return {**sums, **{name: name not in broken for name in lossy}}
