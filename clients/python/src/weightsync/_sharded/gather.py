"""An upload from ranks: each compares its own shards, and the leader gathers their changes and adds up their sums."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._control.daemon import Daemon
from .._control.frames import Layout
from .._errors import LayoutMismatchError, listed, quote
from .._patches.baseline import Baselines, Step
from .._patches.sums import Sums, added, block_count, source_of, sums_of
from .._publish.offer import Head
from .._publish.upload import Owners, Upload
from .._tensors.change import Change, is_sparse, merged
from .._tensors.dtypes import width_of
from .._tensors.region import Region, tile
from .ranks import LEADER, Crew

WINDOW_BYTES = 16 << 20
"""About how much of a model is on its way between ranks at a time. It is a number of spans."""

Plan = Callable[[Any], tuple[Upload, Owners]]
"""Takes the head."""


class Window(NamedTuple):
    """A range of a whole tensor's elements, which travels as one frame."""

    name: str
    start: int
    stop: int
    is_whole: bool = False


class Sender:
    upload: Upload
    """From `prepare` on."""
    _step: Step
    """From `compare` on."""

    def __init__(self, baselines: Baselines, model: str, plan: Plan) -> None:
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
        return self._step.since

    def count(self, windows: list[Window]) -> list[int]:
        return [self._step.count(window.name, *self._own(window)) for window in windows]

    def give(self, windows: list[Window]) -> list[Change]:
        """Its own elements of each window that is whole, and for any other, a patch in the whole tensor's terms."""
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
        self._step.stamp(version, unlike)

    def close(self) -> None:
        if hasattr(self, "_step"):
            self._step.close()

    def _own(self, window: Window) -> tuple[int, int]:
        region = self._regions[window.name]
        return region.before(window.start), region.before(window.stop)


def holders_of(regions: Iterable[Iterable[tuple[str, Region]]]) -> dict[str, dict[Region, list[int]]]:
    """From each rank's regions, the ranks that have each. Between them they must have each element."""
    holders: dict[str, dict[Region, list[int]]] = {}
    shapes = {}
    for rank, its in enumerate(regions):
        for name, region in its:
            shapes[name], by_region = region.shape, holders.setdefault(name, {})
            if region.size:
                by_region.setdefault(region, []).append(rank)
    for name, by_region in holders.items():
        if not tile(by_region, shapes[name]):
            raise LayoutMismatchError(
                f"The ranks' shards of {quote(name)} overlap or leave gaps. Shard it alike on every rank, "
                "and give connect() a process group that has its whole device mesh."
            )
    return holders


class Gathering:
    """Making one checks that the ranks have the same tensors, settles who sends what, and has each compare its own."""

    def __init__(self, crew: Crew, sender: Sender, head: Head | None) -> None:
        outlines = crew.ask(sender.prepare, head)
        self._sender, self._layout = sender, outlines[LEADER][0]
        for rank, (layout, _) in enumerate(outlines):
            if names := [name for name in self._layout | layout if self._layout.get(name) != layout.get(name)]:
                raise LayoutMismatchError(
                    f"Ranks {crew.members[LEADER]} and {crew.members[rank]} disagree on the name, dtype, shape or tie "
                    f"of {listed(map(quote, names))}. Give every rank the same model."
                )
        holders = holders_of(regions.items() for _, regions in outlines)
        self._regions = {name: {ranks[0]: region for region, ranks in its.items()} for name, its in holders.items()}
        assigned = {rank: [name for name, its in self._regions.items() if rank in its] for rank in range(len(outlines))}
        sums = crew.ask_each(sender.compare, assigned)
        self._sums = [
            added([sums[rank][name] for rank in its], block_count(*self._layout[name][1:]))
            for name, its in self._regions.items()
        ]

    def send(self, crew: Crew, daemon: Daemon, stamp: Callable[[str], object]) -> Any:
        """Returns the daemon's reply."""
        upload, (since, *others) = self._sender.upload, crew.ask(self._sender.since)
        since = since if all(each == since for each in others) else None

        def post(since: str | None) -> Any:
            return upload.post(daemon, since, self._changes(crew, upload.patchable if since else ()), self._sums.copy)

        return upload.deliver(post, since, stamp)

    def _windows(self) -> Iterator[tuple[Window, list[int]]]:
        """Each with the ranks that have a part of it."""
        for name, regions in self._regions.items():
            size, step = math.prod(self._layout[name].shape), WINDOW_BYTES // width_of(self._layout[name].dtype)
            for start, stop in pairwise([*range(0, size, step), size]):
                ranks = [rank for rank, region in regions.items() if region.before(start) < region.before(stop)]
                yield Window(name, start, stop), ranks

    def _changes(self, crew: Crew, patchable: Collection[str]) -> Iterator[tuple[str, Change]]:
        windows = list(self._windows())
        counts = _ask(crew, self._sender.count, dict(each for each in windows if each[0].name in patchable))
        batch: dict[Window, list[int]] = {}
        total = 0
        for window, ranks in windows:
            size, width = window.stop - window.start, width_of(self._layout[window.name].dtype)
            count = sum(counts[window].values()) if window in counts else size
            if is_sparse(count, size, width):
                batch[window] = [rank for rank in ranks if counts[window][rank]]
                total += count * (4 + width)
            else:
                batch[window._replace(is_whole=True)] = ranks
                total += size * width
            if total >= WINDOW_BYTES or window is windows[-1][0]:
                for each, parts in _ask(crew, self._sender.give, batch).items():
                    yield each.name, self._join(each, parts)
                batch, total = {}, 0

    def _join(self, window: Window, parts: dict[int, Change]) -> Change:
        name, start, stop, is_whole = window
        dtype = self._layout[name].dtype
        if is_whole and len(parts) == 1:
            return Change(dtype, start, stop, parts.popitem()[1].bits)
        bits = np.empty(stop - start if is_whole else 0, f"i{width_of(dtype)}")
        if is_whole:
            for rank, part in parts.items():
                self._regions[name][rank].put(bits, part.bits, start)
            return Change(dtype, start, stop, bits)
        patches = sorted(parts.values(), key=lambda each: each.start) or [Change(dtype, start, stop, bits)]
        patch = merged(patches, start, stop)
        if patch.indices is None or all(one.stop <= other.start for one, other in pairwise(patches)):
            return patch
        order = np.argsort(patch.indices, kind="stable")
        return patch._replace(bits=patch.bits[order], indices=patch.indices[order])


def _ask(crew: Crew, method: Callable[..., Any], windows: Mapping[Window, list[int]]) -> dict[Window, dict[int, Any]]:
    """Each window's ranks about it, with one message a rank."""
    asked: dict[int, list[Window]] = {}
    for window, ranks in windows.items():
        for rank in ranks:
            asked.setdefault(rank, []).append(window)
    answers = {rank: iter(each) for rank, each in crew.ask_each(method, asked).items()}
    return {window: {rank: next(answers[rank]) for rank in ranks} for window, ranks in windows.items()}
