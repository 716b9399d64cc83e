"""Takes a download to a target, and judges what the target then holds by the version's sums."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from .._control.daemon import Daemon
from .._control.download import Download, Scratch, download_files, download_patches
from .._errors import RankLostError, WeightSyncError, error_of, listed, quote
from .._libraries.settings import settings_files
from .._patches.host import block_sums
from .._patches.sums import Sums, added, block_count
from .._records import Version
from .._tensors.change import Array, Change
from .target import Need, Offered, Target

T = TypeVar("T")

_MOST_MENDED = 500
"""More would not fit in a request, and all come whole."""


def unlike(version: Version, names: Iterable[str]) -> str:
    return f"{listed(map(quote, names))} did not hold version {version.seq} of {quote(version.model)}"


def mismatch(version: Version, names: Iterable[str]) -> WeightSyncError:
    remedy = "Check that no tensors overlap in memory, and that nothing else writes to them."
    return error_of("checksum_mismatch", f"{unlike(version, names)} even when written whole. {remedy}", True)


class Receiver:
    """For one process. A subclass spreads the work over ranks."""

    def __init__(self, daemon: Daemon, model: str, target: Target) -> None:
        self.offered: Offered | None = None
        """Of the download in hand, once that has begun."""
        self.lossy: set[str] = set()
        """Those of its tensors that the caller will not hold bit for bit."""
        self._daemon, self._model, self._target = daemon, model, target
        self._scratch: Scratch | None = Scratch()
        self._sums: Sums = {}
        self._files: tuple[str, dict[str, bytes]] = ("", {})
        self._written: tuple[Offered, Sums] | None = None

    def everywhere(self, method: Callable[..., T], *args: Any) -> list[T]:
        return [method(*args)]

    def everywhere_left(self, method: Callable[[], None]) -> None:
        with suppress(RankLostError):
            self.everywhere(method)

    def stage(self, since: str | None, whole: Sequence[str] = (), at: Any = None, keep: Sequence[str] = ()) -> Version:
        """Downloads and checks an update, and touches neither the tensors nor their devices."""
        numbers = {name: number for number, name in enumerate(self.offered.layout)} if whole and self.offered else {}
        query = {"since": since, "whole": [numbers[name] for name in whole]} if len(whole) <= _MOST_MENDED else {}
        self.offered, tree = None, self._target.adopting is None
        with download_patches(self._daemon, self._model, at=at, tree=tree, **query) as download:
            version = download.version
            if self._target.has_settings and self._files[0] != download.files_id:
                names = settings_files(version.files)
                self._files = (download.files_id, download_files(self._daemon, self._model, names, version.id))
            self.offered = Offered(version, download.layout, download.is_complete, self._files[1], keep)
            needs = self.everywhere(self._target.fit, self.offered)
            owners = {need.owner for each in needs for need in each if need.is_lossy}
            self.lossy = {name for name, spec in download.layout.items() if spec.owner in owners} if owners else set()
            self._route(needs, self._checked(download))
        self._sums = download.sums
        self.everywhere(self._target.stage, self._sums)
        return version

    def stage_again(self) -> Version:
        """What was last written, as an update that changes nothing."""
        assert self._written
        self.offered, self._sums = self._written[0]._replace(is_complete=False), self._written[1]
        self.everywhere(self._target.fit, self.offered)
        self.everywhere(self._target.stage, self._sums)
        return self.offered.version

    def write(self) -> list[str]:
        """Returns the version's tensors that the caller's then differ from. Shards add up, and copies must agree."""
        assert self.offered
        self._written = (self.offered, self._sums)
        wrong: set[str] = set()
        parts: dict[tuple[str, str], dict[Any, Array]] = defaultdict(dict)
        for results in self.everywhere(self._target.write, self._sums):
            for (name, owner, region, _), found in results:
                first = found if isinstance(found, bool) else parts[name, owner].setdefault(region, found)
                if found is False or (first is not found and not np.array_equal(first, found)):
                    wrong.add(owner)
        for (_, owner), by_region in parts.items():
            if added(list(by_region.values()), len(self._sums[owner])).tobytes() != self._sums[owner].tobytes():
                wrong.add(owner)
        if not wrong:
            self.everywhere(self._target.settle)
        return sorted(wrong)

    def _route(self, needs: list[list[Need]], changes: Iterator[tuple[str, Change]]) -> None:
        self._target.take((name, None, change) for name, change in changes)

    def _checked(self, download: Download) -> Iterator[tuple[str, Change]]:
        """What a tensor will not hold bit for bit is summed as it arrives, where it comes whole."""
        if self._scratch:
            self._scratch.renew()
        arrived = []
        for name, change in download.changes(None if download.is_complete else self._scratch):
            if name in self.lossy and change.indices is None:
                arrived.append((name, block_count(change.dtype, [change.start]), block_sums(change.bits)))
            yield name, change
        for name, first, sums in arrived:
            if not np.array_equal(sums, download.sums[name][first : first + len(sums)]):
                raise error_of("checksum_mismatch", f"{quote(name)} arrived damaged. See the daemon's log.", True)
