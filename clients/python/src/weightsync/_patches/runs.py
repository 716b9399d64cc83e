"""How tensors are cut into pieces and joined into runs, and the keys by which their blocks are summed."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._tensors.change import Array, Change
from .._tensors.dtypes import width_of
from .._tensors.slot import Bits

BLOCK_BYTES = 256 << 10
SPAN_BYTES = 2 << 20
"""A frame begins at a multiple of this."""
_HOST_RUN_BYTES = 8 << 20
_DEVICE_PIECE_BYTES = 16 << 20
_DEVICE_RUN_BYTES = 128 << 20


def _split_mix(count: int) -> Array:
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ keys >> np.uint64(31)).view(np.int64)


KEYS = _split_mix(BLOCK_BYTES // 4).reshape(-1, 2).T.copy()
"""A block's sum is that of `word * KEYS[0] + (word >> 32) * KEYS[1]` over its signed 64-bit words, modulo 2^64."""


class Source(NamedTuple):
    """A range of a tensor's elements, which begins at a block."""

    name: str
    dtype: str
    device: Hashable
    start: int
    stop: int
    read: Callable[[int, int], Bits]


@dataclass(eq=False)
class Run:
    """Pieces that lie end to end in one buffer, each padded with zeros to whole rows."""

    device: Hashable
    row: int
    """In bytes. On a device a row is a block, or else all of a small piece, so that every row has the same keys."""
    pieces: list[Source] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])
    """In bytes: of each piece, and of the end."""


@dataclass(eq=False)
class Kept:
    """A baseline's copy of a run: its bytes, in an array or a tensor."""

    memory: Any = None


Found = list[tuple[Change | None, Array]]
"""For each piece of a run: its patch, or None if it is to go whole, and the sums of its blocks."""
Undo = dict[tuple[Kept, int], Change]
"""What a comparison overwrote, by run and offset."""


def runs_of(sources: Iterable[Source]) -> list[Run]:
    """In the order of their first pieces."""
    runs: list[Run] = []
    filling: dict[Hashable, Run] = {}
    for name, dtype, device, start, stop, read in sources:
        width, is_host = width_of(dtype), device is None
        step = (SPAN_BYTES if is_host else _DEVICE_PIECE_BYTES) // width
        for low in range(start, stop, step):
            high = min(stop, low + step)
            size = (high - low) * width
            row = 8 if is_host else min(BLOCK_BYTES, max(512, 1 << (size - 1).bit_length()))
            size += -size % row
            kind = None if is_host else (device, row, width)
            run = filling.get(kind)
            if not run or run.offsets[-1] + size > (_HOST_RUN_BYTES if is_host else _DEVICE_RUN_BYTES):
                run = filling[kind] = Run(device, row)
                runs.append(run)
            run.pieces.append(Source(name, dtype, device, low, high, read))
            run.offsets.append(run.offsets[-1] + size)
    return runs
