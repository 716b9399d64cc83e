"""A follower whose weights lie on several ranks. The leader alone is attached to a daemon."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from .._bodies import Update
from .._daemon import Daemon, Deadline, model_path
from .._errors import NotFoundError, RankLostError, StoppedError, WeightSyncError, error_of, quote
from .._feed import Feed
from .._follower import LOCK_PATIENCE, Follower
from .._records import Version, VersionRef
from .._target import Target
from .._warnings import log
from .link import Link
from .ranks import LEADER, Beat, Crew, run
from .receiver import Receiver
from .scatter import Download, downloading

_BEAT_EVERY = 0.2
_FIRST_PATIENCE = 0.05
_REMEMBERED = 1000

_Problem = tuple[str, str, bool, dict[str, object]]


def _as_problem(error: WeightSyncError | None) -> _Problem | None:
    return None if error is None else (error.code, str(error), error.retryable, error.details)


class _RelayingFeed(Feed):
    relay: Callable[[VersionRef | None], Version]

    def fetch(self, since: VersionRef | None) -> Update:
        """The ranks have taken it, or refused it, by the time this returns."""
        return Update(self.relay(since), False, {}, {})


class ShardedFollower(Follower):
    """Readers on different ranks wait for each other in collectives, so no rank takes its lock alone.

    A version is written only while no rank has a reader. A read with a collective in it cannot end on one rank before
    it has begun on the others, so it sees one version on all of them.
    """

    _feed_class = _RelayingFeed

    def __init__(
        self,
        daemon: Daemon,
        model: str,
        target: Target,
        on_version: Callable[[Version], object] | None,
        link: Link,
        patience: float,
        swaps_parameters: bool,
    ) -> None:
        self._link = link
        self._patience = patience
        self._swaps_parameters = swaps_parameters
        """FSDP does during a forward pass, so the weights can be looked at only while nobody reads."""
        self._receiver = Receiver()
        self._receiver.target = target
        self._is_leaving = False
        self._why_ended: WeightSyncError | None = None
        self._line: dict[int, str] = {}
        """The ids of the version held and of its recent ancestors."""
        super().__init__(daemon, model, target, on_version)

    @contextmanager
    def read(self, timeout: float | None = None) -> Iterator[Version]:
        with super().read(timeout) as version:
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

    def _wait_for_descendant(self, version: VersionRef, held: Version, deadline: Deadline) -> Version:
        def descends(held: Version) -> bool:
            return held.seq >= version.seq and self._line.get(version.seq, version.id) == version.id

        return self._wait_until(descends, version.seq, deadline)

    def _follow(self, first_by: Deadline) -> None:
        def lead(crew: Crew) -> None:
            self._lead(crew, first_by)

        try:
            beat = Beat(min(_BEAT_EVERY, self._patience / 4), self._beat)
            run(self._link, self._patience, [self, self._receiver], lead, beat)
        finally:
            self._link.sever()
            self._receiver.forget()
            self._lock.unbar()

    # The leader's part

    def _lead(self, crew: Crew, first_by: Deadline) -> None:
        feed = self._feed
        assert isinstance(feed, _RelayingFeed)
        feed.relay = lambda since: self._relay(crew, since)
        with closing(feed.updates(first_by)) as updates:
            for update in updates:
                crew.ask(self._settle, update is None, feed.has_version)
        if self._why_ended:
            raise self._why_ended

    def _beat(self, crew: Crew) -> None:
        try:
            if not any(crew.ask(self._hear, _as_problem(self._feed.problem))):
                return
        except RankLostError as error:
            self._why_ended = error
        self._daemon.close()

    def _relay(self, crew: Crew, since: VersionRef | None) -> Version:
        query = {"since": since.id if since else None, "tree": True}
        version = None
        try:
            with self._opening_in_the_end(crew), downloading(self._daemon, self._feed.model, "changes", **query) as got:
                version, is_complete = got.header.version, got.header.complete
                if version == since and not self._feed.is_unserved:
                    return version
                self._switch(crew, got)
        except WeightSyncError as error:
            if not version or error.retryable or isinstance(error, RankLostError):
                raise
            if not is_complete:
                # Whole tensors need no room on the device, and mend a write that failed halfway.
                return self._relay(crew, None)
            crew.ask(self._refuse, version, _as_problem(error))
            self._feed.fail(version, str(error), retry=False)
            return version
        problem = next(filter(None, crew.ask(self._announce, version)), None)
        crew.ask(self._agree, version, problem)
        self._report(version, error_of(*problem) if problem else None)
        return version

    @contextmanager
    def _opening_in_the_end(self, crew: Crew) -> Iterator[None]:
        try:
            yield
        except WeightSyncError:
            crew.ask(self._give_up)
            raise

    def _switch(self, crew: Crew, download: Download) -> None:
        version = download.header.version
        line = self._ancestors(version)
        if self._swaps_parameters:
            self._stop_readers(crew)
        download.scatter(crew, self._receiver)
        self._stop_readers(crew)
        crew.ask(self._write_part)
        crew.ask(self._commit, version, line)

    def _stop_readers(self, crew: Crew) -> None:
        """A reader that is kept out on one rank may be what those on the others wait for, so each round lets it in."""
        patience = _FIRST_PATIENCE
        while not all(crew.ask(self._bar, min(patience, LOCK_PATIENCE, self._patience / 4))):
            if any(crew.ask(self._admit)):
                raise StoppedError("The follower has been closed. Call follow() again.")
            patience *= 2

    def _ancestors(self, version: Version) -> dict[int, str]:
        line = {version.seq: version.id}
        if not version.parent or self._line.get(version.seq - 1) == version.parent:
            return self._line_below(version) | line
        parents: dict[str, str | None] = {}
        with suppress(NotFoundError):
            log_ = self._daemon.call("GET", model_path(self._feed.model, "log"), {"limit": _REMEMBERED})
            parents = {each["id"]: each.get("parent") for each in log_["versions"]}
        parent: str | None = version.parent
        while parent:
            line[version.seq - len(line)] = parent
            parent = parents.get(parent)
        return line

    def _line_below(self, version: Version) -> dict[int, str]:
        return {seq: id for seq, id in self._line.items() if version.seq - _REMEMBERED < seq < version.seq}

    # Every rank's part

    def _hear(self, problem: _Problem | None) -> bool:
        if self._link.place.rank != LEADER:
            self._feed.problem = error_of(*problem) if problem else None
        return self._is_leaving

    def _bar(self, patience: float) -> bool:
        return self._lock.bar(patience)

    def _admit(self) -> bool:
        self._lock.admit()
        return self._is_leaving

    def _write_part(self) -> None:
        """No rank holds a version until all have written."""
        self._version = self._announced = self._feed.held = None
        self._receiver.write()

    def _commit(self, version: Version, line: dict[int, str]) -> None:
        self._version, self._line, self._refused = version, line, None
        self._writes += 1
        self._give_up()
        with self._changed:
            self._changed.notify_all()

    def _give_up(self) -> None:
        self._receiver.forget()
        self._lock.unbar()

    def _refuse(self, version: Version, problem: _Problem | None) -> None:
        assert problem
        self._refused = (version, error_of(*problem))
        log.error("Version %d of %s was not taken: %s", version.seq, quote(self._feed.model), problem[1])

    def _announce(self, version: Version) -> _Problem | None:
        self._taker = threading.current_thread()
        try:
            return _as_problem(self._tell(version))
        finally:
            self._taker = None

    def _agree(self, version: Version, problem: _Problem | None) -> None:
        self._conclude(version, error_of(*problem) if problem else None)
