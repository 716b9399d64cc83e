"""The sums of tensors' blocks, wherever the tensors are."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import ModuleType

import numpy as np

from .._tensors.change import Array
from .._tensors.dtypes import width_of
from .._tensors.slot import Bits, Slot
from . import host
from .runs import BLOCK_BYTES, Source, runs_of

Sums = dict[str, Array]
"""Of each block of each tensor, by name."""


def passes_for(device: Hashable) -> ModuleType:
    """Each has `sums`, `compare` and `fetch`."""
    if device is None:
        return host
    from . import device as module

    return module


def block_count(dtype: str, shape: Sequence[int]) -> int:
    return -(-math.prod(shape) * width_of(dtype) // BLOCK_BYTES)


def source_of(name: str, slot: Slot, dtype: str, read: Callable[[int, int], Bits] | None = None) -> Source:
    """Of a shard, only the blocks that it has a part of."""
    size, block = math.prod(slot.shape), BLOCK_BYTES // width_of(dtype)
    start, stop = slot.region.extent if slot.region else (0, size)
    start, stop = start - start % block, min(size, stop + -stop % block)
    return Source(name, dtype, slot.device, start, stop, read or partial(slot.read, dtype))


def sums_of(sources: Sequence[Source]) -> Sums:
    """From each tensor's first block to its source's last. Those before the source are 0."""
    sums = {each.name: np.zeros(block_count(each.dtype, [each.stop]), np.int64) for each in sources}
    for device in {each.device for each in sources}:
        runs = runs_of(each for each in sources if each.device == device)
        for run, by_piece in zip(runs, passes_for(device).sums(runs) if runs else ()):
            for piece, own in zip(run.pieces, by_piece):
                first = block_count(piece.dtype, [piece.start])
                sums[piece.name][first : first + len(own)] = own
    return sums


def added(parts: Sequence[Array], count: int) -> Array:
    """The sums of a tensor of so many blocks, from those of its shards."""
    total = np.zeros(count, np.int64)
    for part in parts:
        total[: len(part)] += part
    return total
