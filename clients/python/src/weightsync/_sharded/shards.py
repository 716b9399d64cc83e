"""What sending and receiving share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._dtensor import ShardSlot
from .._records import VersionRef
from .._region import Region
from .._slot import Array, Slot, bits_of

WINDOW_BYTES = 16 << 20
"""About how much of a model is on its way between ranks at a time."""


@dataclass(frozen=True)
class Shard:
    dtype: str
    region: Region
    bits: Array
    """Flat."""

    def widened(self) -> "Shard":
        """The same values, from BF16 or F16, as F32."""
        if self.dtype == "F16":
            return Shard("F32", self.region, self.bits.view("<f2").astype("<f4").view("<i4"))
        return Shard("F32", self.region, np.left_shift(self.bits.view("<u2"), 16, dtype="<u4").view("<i4"))


@dataclass(frozen=True)
class Baseline:
    """This rank's share of a version, in host memory. The next upload is compared with it."""

    version: VersionRef
    shards: dict[str, Shard]


def region_of(slot: Slot) -> Region:
    return slot.region if isinstance(slot, ShardSlot) else Region.whole(slot.shape)


def local_of(slot: Slot) -> Slot:
    return slot.local if isinstance(slot, ShardSlot) else slot


def width_of(dtype: str) -> int:
    return bits_of(dtype) // 8


def widens(held: str, wanted: str) -> bool:
    """Whether a tensor sent as `wanted` can be told as changes to a narrower one, as an f32 learner's is."""
    return wanted == "F32" and held in ("BF16", "F16")


def holders_of(regions: Iterable[Iterable[tuple[str, Region]]]) -> dict[str, dict[Region, list[int]]]:
    """From each rank's regions, the ranks that have each. The first of them speaks for the rest."""
    holders: dict[str, dict[Region, list[int]]] = {}
    for rank, its in enumerate(regions):
        for name, region in its:
            if region.size:
                holders.setdefault(name, {}).setdefault(region, []).append(rank)
    return holders


def as_args(by_rank: Mapping[int, Any]) -> dict[int, tuple[Any, ...]]:
    return {rank: (each,) for rank, each in by_rank.items()}
