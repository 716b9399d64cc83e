"""The publisher's copy of what it last sent, and a step: the comparison of the next weights with it."""

import threading
from bisect import bisect_right, insort
from collections.abc import Collection, Generator, Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from .._errors import BadArgumentError, quote
from .._tensors.change import Array, Change
from .._tensors.dtypes import width_of
from .._tensors.slot import Slot
from .runs import Kept, Run, Undo, runs_of
from .sums import passes_for, source_of

_START = attrgetter("start")


@dataclass
class _Stamp:
    """What became of a step, which the next may be compared before anyone knows."""

    version: str | None = None
    unlike: Collection[str] = ()
    """The tensors that are not as that version has them."""


@dataclass
class Baseline:
    """Of one model: of its tensors as they were sent, or of this rank's shards of them."""

    runs: dict[Hashable, Kept] = field(default_factory=dict)
    stamp: _Stamp = field(default_factory=_Stamp)
    unsent: list[list[Undo]] = field(default_factory=list)
    """For each step that may still have to be read from it, what later ones have overwritten."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class Baselines:
    def __init__(self, place: str) -> None:
        if place not in ("host", "device"):
            raise BadArgumentError(f"The baseline is kept on the 'host' or the 'device', not on {quote(place)}.")
        self.on_device = place == "device"
        self.by_model: dict[str, Baseline] = {}

    def free(self) -> None:
        """A step that is under way gives its baseline back to the old dict."""
        self.by_model.clear()
        self.by_model = {}


class _Piece(NamedTuple):
    dtype: str
    device: Hashable
    start: int
    stop: int
    kept: Kept
    offset: int
    patch: Change | None
    sums: Array


class Step:
    """It has the model's baseline to itself until `release`. Another step that begins meanwhile makes a new one.

    Comparing overwrites the baseline, which then counts as a version only once the step is stamped. So whatever goes
    wrong in between, the next step goes whole.
    """

    def __init__(self, baselines: Baselines, model: str, *, lazily: bool = False) -> None:
        """`lazily`, it compares only as far as `changes` has been asked for."""
        self._home, self._model, self._on_device = baselines.by_model, model, baselines.on_device
        self._baseline = baseline = self._home.pop(model, None) or Baseline()
        self._earlier, baseline.runs = baseline.runs, {}
        self._before, self._stamp = baseline.stamp, _Stamp()
        baseline.stamp = self._stamp
        self._later: list[Undo] = []
        undo: Undo = {}
        with baseline.lock:
            for each in baseline.unsent:
                each.append(undo)
            self._undo = undo if baseline.unsent else None
        self._is_lazy, self._is_released = lazily and self._undo is None, False
        self._sizes: dict[str, int] = {}
        self._pieces: dict[str, list[_Piece]] = {}
        self._comparing: Generator[None, None, None] | None = None

    @property
    def since(self) -> str | None:
        """The id of the version that its patches lead from. Ask once the step before has ended."""
        return self._before.version

    def compare(self, slots: Mapping[str, tuple[Slot, str]], *, is_all: bool = True) -> None:
        """Each as the dtype that goes with it. Unless that `is_all`, more may follow."""
        sources = [source_of(name, slot.local, dtype) for name, (slot, dtype) in slots.items()]
        self._sizes |= {each.name: each.stop for each in sources}
        self._pieces |= {name: [] for name in slots}
        forms = {name: (slot.shape, slot.region) for name, (slot, _) in slots.items()}
        jobs = []
        for run in runs_of(sources):
            key = tuple((piece[:5], forms[piece.name]) for piece in run.pieces)
            jobs.append((run, self._baseline.runs.setdefault(key, self._earlier.pop(key, Kept()))))
        if is_all:
            # The old memory goes first.
            self._earlier = {}
        self._comparing = self._compare(jobs)
        if not self._is_lazy:
            with self._baseline.lock:
                for _ in self._comparing:
                    pass

    def changes(self, name: str, is_whole: bool, start: int = 0, stop: int | None = None) -> Iterator[Change]:
        """They cover a range of a tensor, by default all of it."""
        stop = self._sizes[name] if stop is None else stop
        is_whole = is_whole or name in self._before.unlike
        for piece in self._covering(name, start, stop):
            yield (self._whole(piece) if is_whole or not piece.patch else piece.patch).within(start, stop)

    def count(self, name: str, start: int, stop: int) -> int:
        """How many values `changes` has for a range."""
        patches = [each.patch for each in self._covering(name, start, stop) if name not in self._before.unlike]
        parts = [each.within(start, stop) for each in patches if each]
        return stop - start - sum(each.stop - each.start - len(each.bits) for each in parts)

    def sums(self, name: str) -> list[Array]:
        return [piece.sums for piece in self._covering(name, 0, self._sizes[name])]

    def stamp(self, version: str, unlike: Collection[str] = ()) -> None:
        self._stamp.version, self._stamp.unlike = version, unlike

    def release(self) -> None:
        """Lets the next step begin before this one is sent."""
        if not self._is_released:
            self._is_released, self._earlier = True, {}
            self._baseline.unsent.append(self._later)
            self._home[self._model] = self._baseline

    def close(self) -> None:
        if self._comparing:
            self._comparing.close()
        self.release()
        with self._baseline.lock:
            self._baseline.unsent[:] = [each for each in self._baseline.unsent if each is not self._later]
        self._baseline, self._pieces, self._later, self._undo = Baseline(), {}, [], None

    def _compare(self, jobs: list[tuple[Run, Kept]]) -> Generator[None, None, None]:
        with ExitStack() as stack:
            passes = {}
            for device in {run.device for run, _ in jobs}:
                own = [job for job in jobs if job[0].device == device]
                passes[device] = passes_for(device).compare(own, self._on_device, self._undo)
                stack.callback(passes[device].close)
            for run, kept in jobs:
                for piece, offset, found in zip(run.pieces, run.offsets, next(passes[run.device])):
                    # A tensor's last piece may be in an earlier run, with other small ones.
                    insort(self._pieces[piece.name], _Piece(*piece[1:5], kept, offset, *found), key=_START)
                yield

    def _covering(self, name: str, start: int, stop: int) -> Iterator[_Piece]:
        pieces = self._pieces[name]
        while start < stop:
            at = bisect_right(pieces, start, key=_START) - 1
            if at < 0 or pieces[at].stop <= start:
                assert self._comparing
                next(self._comparing)
                continue
            start = pieces[at].stop
            yield pieces[at]

    def _whole(self, piece: _Piece) -> Change:
        width = width_of(piece.dtype)
        with self._baseline.lock:
            memory = piece.kept.memory[piece.offset : piece.offset + (piece.stop - piece.start) * width]
            bits = passes_for(piece.device).fetch(memory).view(f"i{width}")
            bits = bits.copy() if self._is_released else bits
            for undo in reversed(self._later):
                if lost := undo.get((piece.kept, piece.offset)):
                    bits[slice(None) if lost.indices is None else lost.indices] = lost.bits
        return Change(piece.dtype, piece.start, piece.stop, bits)
