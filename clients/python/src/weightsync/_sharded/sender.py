"""One rank's part in an upload: it compares its shards with what it last sent, and hands over what is asked for."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._offer import Head
from .._records import VersionRef
from .._region import Region, index_dtype
from .._slot import CHUNK_ELEMENTS, Array
from .._upload import Upload
from .shards import Baseline, Shard, local_of, region_of, widens, width_of


@dataclass(frozen=True)
class Outline:
    """The tensors of an upload, as one rank sees them."""

    specs: dict[str, tuple[str, tuple[int, ...]]]
    """Each untied tensor's dtype and whole shape, in order."""
    tied: dict[str, str]
    regions: dict[str, Region]


@dataclass(frozen=True)
class Window:
    name: str
    low: int
    high: int
    """Rows of the whole."""
    is_whole: bool


@dataclass(frozen=True)
class Piece:
    """A rank's elements in a window: all, or those at `indices`, which count from the window's start."""

    values: Array
    indices: Array | None = None


class Sender:
    upload: Upload
    """From `prepare` on."""

    def __init__(self, model: str, baselines: dict[str, Baseline], plan: Callable[[Head | None], Upload]) -> None:
        self._model = model
        self._baselines = baselines
        self._plan: Callable[[Head | None], Upload] | None = plan
        self._mine: dict[str, tuple[str, Region]] = {}
        self._copy: Array | None = None
        self._shards: dict[str, Shard] = {}
        self._changed: dict[str, Array | None] = {}

    def prepare(self, head: Head | None) -> Outline:
        assert self._plan
        self.upload, self._plan = self._plan(head), None
        owners = self.upload.owners.items()
        return Outline(
            {name: (dtype, slot.shape) for name, (slot, dtype) in owners},
            dict(self.upload.tied),
            {name: region_of(slot) for name, (slot, _) in owners},
        )

    def assign(self, names: list[str]) -> None:
        """Those of which no earlier rank has the same region."""
        owners = self.upload.owners
        self._mine = {name: (owners[name][1], region_of(owners[name][0])) for name in names}

    def share(self) -> Upload:
        """Its shards end to end, to be copied for `use_copy`. It then lets go of the caller's tensors."""
        owners = self.upload.owners
        self.upload = replace(self.upload, owners={}, chunks=())
        size = sum(region.size * width_of(dtype) for dtype, region in self._mine.values())
        chunks = (chunk for name, (dtype, _) in self._mine.items() for chunk in local_of(owners[name][0]).chunks(dtype))
        return replace(self.upload, size=size, chunks=(chunk.view(np.uint8) for chunk in chunks))

    def use_copy(self, copy: Array | None) -> None:
        self._copy = copy

    def compare(self, since: VersionRef | None, whole: set[str]) -> dict[str, int | None]:
        """How many elements of each shard changed, or None if it had better go whole. The baseline is overwritten."""
        baseline = self._baselines.pop(self._model, None)
        is_valid = baseline is not None and baseline.version == since
        kept = baseline.shards if baseline else {}
        for name, each in kept.items():
            if name in self._mine and widens(each.dtype, self._mine[name][0]):
                kept[name] = each.widened()
        kept = {name: each for name, each in kept.items() if self._mine.get(name) == (each.dtype, each.region)}
        del baseline
        for name, chunks in self._sources():
            dtype, region = self._mine[name]
            shard = kept.get(name) or Shard(dtype, region, np.empty(region.size, f"<i{width_of(dtype)}"))
            self._shards[name] = shard
            self._changed[name] = _overwrite(shard.bits, chunks, is_valid and name in kept and name not in whole)
        return {name: None if indices is None else len(indices) for name, indices in self._changed.items()}

    def give(self, windows: list[Window]) -> list[Piece]:
        return [self._piece(window) for window in windows]

    def keep(self, version: VersionRef) -> None:
        self._baselines[self._model] = Baseline(version, self._shards)

    def _sources(self) -> Iterator[tuple[str, Iterable[Array]]]:
        end = 0
        for name, (dtype, region) in self._mine.items():
            if self._copy is None:
                yield name, local_of(self.upload.owners[name][0]).chunks(dtype)
                continue
            step = CHUNK_ELEMENTS * width_of(dtype)
            start, end = end, end + region.size * width_of(dtype)
            yield name, [self._copy[at : min(at + step, end)] for at in range(start, end, step)]

    def _piece(self, window: Window) -> Piece:
        shard, changed = self._shards[window.name], self._changed[window.name]
        part, span = shard.region.rows(window.low, window.high)
        if window.is_whole or changed is None:
            return Piece(shard.bits[span])
        # Bounds of another dtype would have all of the indices converted.
        first, last = np.array([span.start, span.stop - 1], changed.dtype)
        indices = changed[changed.searchsorted(first, "left") : changed.searchsorted(last, "right")]
        places = part.to_whole(indices.astype(np.int64) - span.start)
        return Piece(shard.bits[indices], places.astype(index_dtype(math.prod(part.shape))))


def _overwrite(bits: Array, chunks: Iterable[Array], compares: bool) -> Array | None:
    """Returns where the bits differed, unless those indices and values would be as large as all of the bits."""
    dtype = np.dtype(index_dtype(len(bits)))
    found: list[Array] | None = [] if compares else None
    room, end = bits.nbytes, 0
    for chunk in chunks:
        new = chunk.view(np.uint8).view(bits.dtype)
        start, end = end, end + len(new)
        if found is not None:
            indices = np.flatnonzero(new != bits[start:end])
            room -= len(indices) * (dtype.itemsize + bits.itemsize)
            if room > 0:
                bits[start:end][indices] = new[indices]
                found.append((indices + start).astype(dtype))
                continue
            found = None
        bits[start:end] = new
    return None if found is None else np.concatenate(found)
