"""One rank's part in an upload: it compares its shards with its baseline, and hands over what is asked for."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from .._control.frames import Layout
from .._patches.baseline import Baselines, Step
from .._patches.sums import Sums, source_of, sums_of
from .._publish.offer import Head
from .._publish.upload import Owners, Upload
from .._tensors.change import Change, merged
from .._tensors.region import Region


class Window(NamedTuple):
    """A range of a whole tensor's elements, which travels as one frame."""

    name: str
    start: int
    stop: int
    is_whole: bool = False


class Sender:
    upload: Upload
    """From `prepare` on."""
    _step: Step | None = None

    def __init__(self, baselines: Baselines, model: str, plan: Callable[[Head | None], tuple[Upload, Owners]]) -> None:
        self._baselines, self._model = baselines, model
        self._plans = [plan]
        self._owners: Owners = {}
        self._regions: dict[str, Region] = {}

    def prepare(self, head: Head | None) -> tuple[Layout, dict[str, Region]]:
        self.upload, self._owners = self._plans.pop()(head)
        self._regions = {name: slot.region or Region.whole(slot.shape) for name, (slot, _) in self._owners.items()}
        return self.upload.layout, self._regions

    def compare(self, names: list[str]) -> Sums:
        """Those of which no earlier rank has the same region. Afterwards it has let go of the caller's tensors."""
        mine, self._owners = {name: self._owners[name] for name in names}, {}
        step = self._step = Step(self._baselines, self._model)
        step.compare(mine)
        step.release()
        shards = {name for name, (slot, _) in mine.items() if self._regions[name].size < math.prod(slot.shape)}
        sums = sums_of([source_of(name, *mine[name]) for name in names if name in shards])
        return sums | {name: np.concatenate(step.sums(name)) for name in names if name not in shards}

    def since(self) -> str | None:
        assert self._step
        return self._step.since

    def count(self, windows: list[Window]) -> list[int]:
        assert self._step
        return [self._step.count(window.name, *self._own(window)) for window in windows]

    def give(self, windows: list[Window]) -> list[Change]:
        """Its own elements of each window that is whole, and for any other, a patch in the whole tensor's terms."""
        assert self._step
        given = []
        for window in windows:
            low, high = self._own(window)
            changes = list(self._step.changes(window.name, window.is_whole, low, high))
            if window.is_whole:
                given.append(Change(changes[0].dtype, low, high, np.concatenate([each.bits for each in changes])))
            else:
                given.append(self._regions[window.name].to_whole(merged(changes, low, high), window.start, window.stop))
        return given

    def stamp(self, version: str, unlike: Collection[str] = ()) -> None:
        assert self._step
        self._step.stamp(version, unlike)

    def close(self) -> None:
        if self._step:
            self._step.close()

    def _own(self, window: Window) -> tuple[int, int]:
        region = self._regions[window.name]
        return region.before(window.start), region.before(window.stop)
