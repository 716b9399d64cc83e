"""The leader's part in a download: it reads the daemon's reply a window at a time, and gives each rank its own."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._control.daemon import Daemon
from .._follow.receiver import Receiver
from .._follow.target import Delivery, Need, Target
from .._tensors.change import Change
from .._tensors.region import Region
from . import gather
from .ranks import Crew

T = TypeVar("T")


class Scatterer(Receiver):
    def __init__(self, daemon: Daemon, model: str, target: Target, crew: Crew) -> None:
        super().__init__(daemon, model, target)
        # No scratch memory: no rank keeps more than its own part of a download.
        self._crew, self._scratch = crew, None

    def everywhere(self, method: Callable[..., T], *args: Any) -> list[T]:
        return self._crew.ask(method, *args)

    def _route(self, needs: list[list[Need]], changes: Iterator[tuple[str, Change]]) -> None:
        # Only shards that make up the whole have sums that can be checked.
        gather.holders_of([(need.name, need.region) for need in its if need.region] for its in needs)
        takers: dict[str, dict[Region | None, set[int]]] = {}
        for rank, its in enumerate(needs):
            for need in its:
                takers.setdefault(need.owner, {}).setdefault(need.region, set()).add(rank)
        waiting: dict[int, list[Delivery]] = {}
        total = 0
        for name, change in changes:
            for region, ranks in takers.get(name, {}).items():
                part = region.to_local(change) if region else change
                if len(part.bits):
                    for rank in ranks:
                        waiting.setdefault(rank, []).append((name, region, part))
                    total += part.bits.nbytes + (0 if part.indices is None else part.indices.nbytes)
            if total >= gather.WINDOW_BYTES:
                self._crew.ask_each(self._target.take, waiting)
                waiting, total = {}, 0
        self._crew.ask_each(self._target.take, waiting)
