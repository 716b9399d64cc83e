"""One rank's part in a download: it says which slices it holds, is given those, and writes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from .._records import Version
from .._region import Region
from .._slot import Array, Change, Slot
from .._target import Fit, Spec, Target
from .shards import Baseline, Shard, local_of, region_of


@dataclass(frozen=True)
class Delivery:
    """Some of a region's elements: the next ones in order, or the values of `indices`, which may come apart."""

    name: str
    region: Region
    dtype: str
    span: slice | None = None
    values: Array | None = None
    indices: Array | None = None


class Receiver:
    target: Target

    def __init__(self) -> None:
        self._fit: Fit | None = None
        self._values: dict[tuple[str, Region], tuple[str, Array]] = {}
        self._indices: dict[tuple[str, Region], Array] = {}
        self._write: Callable[[], None] | None = None

    def fit(
        self, version: Version, layout: dict[str, Spec] | None, files: Mapping[str, bytes]
    ) -> list[tuple[str, Region]]:
        """Returns the regions that it needs of each of the model's untied tensors."""
        self.forget()
        fit = self._fit = self.target.fit(version, layout, files.__getitem__)
        wanted = ((fit.layout[name].owner, region_of(slot)) for name, slot in fit.binding.slots.items())
        return [(owner, region) for owner, region in dict.fromkeys(wanted) if owner not in fit.local]

    def take(self, deliveries: list[Delivery]) -> None:
        for each in deliveries:
            key = (each.name, each.region)
            if each.indices is not None:
                self._indices[key] = each.indices
            elif each.values is not None and each.span is None:
                self._values[key] = (each.dtype, each.values)
            elif each.values is not None:
                if key not in self._values:
                    self._values[key] = (each.dtype, np.empty(each.region.size, each.values.dtype))
                self._values[key][1][each.span] = each.values

    def stage(self) -> None:
        assert self._fit
        self._write = self.target.stage_fit(self._fit, self._change)

    def write(self) -> None:
        assert self._write
        self._write()

    def baseline(self, mine: list[tuple[str, Region]]) -> Baseline:
        """After a whole version, of the regions that this rank would send."""
        assert self._fit
        shards = {name: Shard(self._values[name, each][0], each, self._values[name, each][1]) for name, each in mine}
        return Baseline(self._fit.version, shards)

    def forget(self) -> None:
        self._fit, self._write, self._values, self._indices = None, None, {}, {}

    def _change(self, owner: str, slot: Slot) -> Change | None:
        key = (owner, region_of(slot))
        if key not in self._values:
            return None
        (dtype, values), indices = self._values[key], self._indices.get(key)
        return Change(dtype, values.reshape(local_of(slot).shape) if indices is None else values, indices)
