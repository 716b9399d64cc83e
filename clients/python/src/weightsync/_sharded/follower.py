"""A follower whose weights lie on several ranks. The leader alone is attached to a daemon."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._control.daemon import Deadline, model_path
from .._errors import NotFoundError, RankLostError, StoppedError, WeightSyncError
from .._follow.follower import LOCK_PATIENCE, Follower
from .._records import Version, VersionRef
from .ranks import LEADER, Crew, Ranks, run
from .scatter import Scatterer

_BEAT_EVERY = 0.2
_FIRST_PATIENCE = 0.05
_REMEMBERED = 1000


class ShardedFollower(Follower):
    """Readers on different ranks wait for each other in collectives, so no rank takes its lock alone.

    A version is written only while no rank has a reader. A read with a collective in it cannot end on one rank before
    it has begun on the others, so it sees one version on all of them.
    """

    def __init__(self, ranks: Ranks, patience: float, swaps_parameters: bool, *args: Any) -> None:
        link = ranks.new_link(patience)
        super().__init__(*args)
        self._ranks, self._link, self._patience = ranks, link, patience
        self._lag_patience = min(self._lag_patience, patience / 4)
        self._swaps_parameters = swaps_parameters
        """FSDP does during a forward pass, so the weights can be looked at only while nobody reads."""
        self._is_leaving = False
        self._why_ended: WeightSyncError | None = None
        self._line: dict[int, str] = {}
        """The ids of the version held and of its recent ancestors."""

    @contextmanager
    def read(self, timeout: float | None = None, *, max_lag: int | None = None) -> Iterator[Version]:
        with super().read(timeout, max_lag=max_lag) as version:
            yield version
            # Collectives that a device has only queued would let the other ranks count this read as over.
            self._target.synchronize()

    def close(self) -> None:
        """Ends the follower on every rank, at one version."""
        self._is_leaving = True
        super().close()

    def _is_readable(self) -> bool:
        """One rank cannot load its weights again alone. The next update does, on all."""
        return True

    def _come_within(self, max_lag: int, deadline: Deadline) -> None:
        """If each judged for itself, one could be reading, and waiting in a collective for one that waits for it."""
        wait, call = super()._come_within, {"call": "read", "model": self._model, "max_lag": max_lag}
        self._ranks.call(self._patience, lambda: call, [], lambda _: wait(max_lag, deadline))

    def _last_held(self) -> VersionRef | None:
        """`_held` is None during a write."""
        line = self._line
        return VersionRef(max(line), line[max(line)]) if line else None

    def _ask_lag(self, held: VersionRef) -> tuple[int, int]:
        return super()._ask_lag(held) if self._link.place.rank == LEADER else self._heard

    def _wait_for_descendant(self, version: VersionRef, held: Version, deadline: Deadline) -> Version:
        def descends(held: Version) -> bool:
            return held.seq >= version.seq and self._line.get(version.seq, version.id) == version.id

        return self._wait_until(descends, version.seq, deadline)

    def _follow(self, deadline: Deadline) -> None:
        try:
            beat = (min(_BEAT_EVERY, self._patience / 4), self._beat)
            run(self._link, self._patience, [self, self._target], lambda crew: self._lead(crew, deadline), beat)
        finally:
            self._link.sever()
            self._end_update()

    # The leader's part

    def _lead(self, crew: Crew, deadline: Deadline) -> None:
        self._receiver = Scatterer(self._daemon, self._model, self._target, crew)
        super()._follow(deadline)
        if self._why_ended:
            raise self._why_ended

    def _beat(self, crew: Crew) -> None:
        self._ask_lag(self._last_held() or VersionRef(0, ""))
        try:
            if not any(crew.ask(self._hear, self._problem, self._heard)):
                return
        except RankLostError as error:
            self._why_ended = error
        self._daemon.close()

    def _stage(self) -> Version:
        if self._swaps_parameters:
            self._stop_readers()
        return super()._stage()

    @contextmanager
    def _without_readers(self, check: Callable[[], None]) -> Iterator[None]:
        """Each rank lets them in again in `_end_update`."""
        self._stop_readers()
        yield

    def _write(self, version: Version) -> Version:
        # If the leader dies, no rank may go on with what only some have written.
        self._receiver.everywhere(self._lose)
        version = super()._write(version)
        self._receiver.everywhere(self._descend, self._ancestors(version))
        return version

    def _stop_readers(self) -> None:
        """A reader that is kept out on one rank may be what those on the others wait for, so each round lets it in."""
        patience, everywhere = _FIRST_PATIENCE, self._receiver.everywhere
        while not all(everywhere(self._bar, min(patience, LOCK_PATIENCE, self._patience / 4))):
            if any(everywhere(self._admit)):
                raise StoppedError("The follower has been closed. Call follow() again.")
            patience *= 2

    def _ancestors(self, version: Version) -> dict[int, str]:
        line = {version.seq: version.id}
        if not version.parent or self._line.get(version.seq - 1) == version.parent:
            return {seq: id for seq, id in self._line.items() if version.seq - _REMEMBERED < seq < version.seq} | line
        parents: dict[str, str | None] = {}
        with suppress(NotFoundError):
            log = self._daemon.call("GET", model_path(self._model, "log"), {"limit": _REMEMBERED})
            parents = {each["id"]: each.get("parent") for each in log["versions"]}
        parent: str | None = version.parent
        while parent:
            line[version.seq - len(line)] = parent
            parent = parents.get(parent)
        return line

    # Every rank's part

    def _hear(self, problem: WeightSyncError | None, heard: tuple[int, int]) -> bool:
        if self._link.place.rank != LEADER:
            self._problem, self._heard = problem, heard
        return self._is_leaving

    def _bar(self, patience: float) -> bool:
        return self._lock.bar(patience)

    def _admit(self) -> bool:
        self._lock.admit()
        return self._is_leaving

    def _descend(self, line: dict[int, str]) -> None:
        self._line = line

    def _end_update(self) -> None:
        self._lock.unbar()
        super()._end_update()
