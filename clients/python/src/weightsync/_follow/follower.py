"""Keeps the caller's tensors at the daemon's live version, from a thread of its own."""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from .._control.arguments import versions_behind
from .._control.daemon import Daemon, Deadline, model_path
from .._errors import BadArgumentError, WaitTimeoutError, WeightSyncError, describe, error_of, log, named, quote
from .._records import Promoted, Version, VersionRef, parse_version
from .._tensors.weights import forget_casts
from .lock import ReadWriteLock
from .receiver import Receiver, mismatch, unlike
from .subscriber import Subscriber
from .target import Target

LOCK_PATIENCE = 5.0
_ASK_LAG_EVERY = 0.5
"""A lag can also shrink with no update, as when the node is put on hold."""
_NO_VERDICT = ("no_daemon", "stopped", "timeout", "rank_lost")
"""Failures that say nothing of the version."""

OnVersion = Callable[[Version], object]
_Goal = int | VersionRef
"""At least that `seq`, or that very version."""


class Follower(Subscriber):
    """Made by `Mesh.follow`. It runs until it is closed, or the process exits. The tensors then keep their version."""

    _kind, _remedy = "follower", "Call follow() again."

    def __init__(self, daemon: Daemon, model: str, target: Target, on_version: OnVersion | None) -> None:
        super().__init__(daemon, model)
        self._receiver = Receiver(self._daemon, model, target)
        self._target, self._on_version = target, on_version
        self._lock = ReadWriteLock(LOCK_PATIENCE)
        self._taking = threading.RLock()
        self._taker: threading.Thread | None = None
        self._writes = 0
        self._reader = threading.local()
        self._version: Version | None = None
        self._announced: Version | None = None
        """`_version`, once `on_version` has run and the daemon has been told."""
        self._refused: tuple[VersionRef, WeightSyncError] | None = None
        self._announced_refusal: tuple[VersionRef, WeightSyncError] | None = None
        """`_refused`, once the daemon has been told."""
        self._is_served = False
        """Whether `on_version` has succeeded for `_version`."""
        self._deleted: WeightSyncError | None = None

    @property
    def version(self) -> Version | None:
        """What the tensors hold. Outside `read()` it may change at any time."""
        return self._version

    @property
    def error(self) -> WeightSyncError | None:
        """Why it is not keeping up, if it is not."""
        refused = self._refused
        return self._ended or self._problem or (refused[1] if refused else self._deleted)

    @property
    def unwritten(self) -> list[str]:
        """With `partial`: the caller's tensors that the version lacks."""
        return list(self._target.unwritten)

    @property
    def unused(self) -> list[str]:
        """The version's tensors, of the files that are followed, that the caller has no place for."""
        return list(self._target.unused)

    @contextmanager
    def read(self, timeout: float | None = None, *, max_lag: int | None = None) -> Iterator[Version]:
        """Keeps updates out during the block. Waits for a first version, and until `lag` is at most `max_lag`."""
        self._check_process()
        deadline = Deadline(timeout)
        if max_lag is not None:
            self._come_within(versions_behind(max_lag), deadline)
        is_nested, reloaded = self._would_block_updates(), False
        while True:
            with self._lock.read(deadline.left):
                if self._version and (is_nested or self._is_readable()):
                    if getattr(self._reader, "writes", None) != self._writes:
                        self._reader.writes = self._writes
                        forget_casts()
                    yield self._version
                    return
            if not self._version:
                self._wait_for_other(None, 0, deadline)
            elif reloaded:
                raise error_of("bad_tensor", "Something keeps overwriting the followed weights. Leave them alone.")
            else:
                self._reload()
                reloaded = True

    def wait_for(self, version: int | VersionRef, timeout: float | None = None) -> Version:
        """Waits for at least that `seq`, or for that version or a descendant. Returns the version that is held.

        A channel may go backwards, so for what `promote` returned it waits for that very version.
        """
        self._check_process()
        deadline = Deadline(timeout)
        if isinstance(version, Promoted):
            return self._wait_until(lambda held: held == version, version, deadline)
        if not isinstance(version, VersionRef):
            seq = operator.index(version)
            return self._wait_until(lambda held: held.seq >= seq, seq, deadline)
        held = self._wait_until(lambda held: held.seq >= version.seq, version.seq, deadline)
        if held == version or held.parent == version.id:
            return held
        return self._wait_for_descendant(version, held, deadline)

    def _start(self) -> None:
        try:
            with self._target.claiming():
                super()._start()
        except BadArgumentError:
            self.close()
            raise

    def _run(self, first_by: Deadline) -> None:
        super()._run(first_by)
        self._target.release()

    def _wake(self) -> bool:
        self._target.release()
        self._lock.wake()
        return threading.current_thread() not in (self._thread, self._taker)

    def _why_not_started(self) -> WeightSyncError | None:
        return None if self._version else self._refused[1] if self._refused else self._ended

    def _is_readable(self) -> bool:
        return self._target.is_readable()

    def _come_within(self, max_lag: int, deadline: Deadline) -> None:
        while not self._ended:
            held, lag = self._version, self.lag
            if held and lag <= max_lag:
                return
            if self._would_block_updates():
                raise BadArgumentError(
                    "No version can arrive during read() or on_version. Give `max_lag` outside them."
                )
            left = deadline.left
            pause = Deadline(_ASK_LAG_EVERY if left is None else min(left, _ASK_LAG_EVERY))
            try:
                self._wait_for_other(held, held.seq + lag - max_lag if held else 0, pause)
            except WaitTimeoutError as error:
                if left == 0:
                    raise WaitTimeoutError(f"Its lag is {lag}, and `max_lag` is {max_lag}. {error}") from None
        raise self._ended.with_traceback(None)

    def _wait_for_other(self, held: Version | None, goal: _Goal, deadline: Deadline) -> None:
        self._wait(lambda: None if self._version == held else self._version, goal, deadline)

    def _wait_for_descendant(self, version: VersionRef, held: Version, deadline: Deadline) -> Version:
        # Only the daemon knows what descends from what.
        query = {"version": version.id, "timeout": deadline.milliseconds}
        path = model_path(self._model, "wait")
        live = parse_version(VersionRef, self._daemon.call("GET", path, query, patience=None, connect_by=deadline))
        if self._would_block_updates():
            return held
        # What it held before may be further on than `live`, and yet no descendant.
        return self._wait_until(lambda now: now == live or (now != held and now.seq > live.seq), live.seq, deadline)

    def _would_block_updates(self) -> bool:
        return self._lock.is_reading() or threading.current_thread() is self._taker

    def _wait_until(self, is_enough: Callable[[Version], bool], goal: _Goal, deadline: Deadline) -> Version:
        if not self._would_block_updates():
            return self._wait(lambda: held if (held := self._announced) and is_enough(held) else None, goal, deadline)
        if self._version and is_enough(self._version):
            return self._version
        raise BadArgumentError("No version can arrive during read() or on_version. Call wait_for() outside them.")

    def _wait(self, find: Callable[[], Version | None], goal: _Goal, deadline: Deadline) -> Version:
        with self._changed:
            while not (found := find()):
                refused = self._announced_refusal
                is_goal = refused and (refused[0].seq >= goal if isinstance(goal, int) else refused[0] == goal)
                if refused and is_goal and refused is self._refused:
                    raise refused[1].with_traceback(None)
                if self._ended:
                    raise self._ended.with_traceback(None)
                if deadline.left == 0:
                    holds = f"version {self._version.seq}" if self._version else "no version"
                    why = self.error or 'See "weightsync status".'
                    raise WaitTimeoutError(f"The follower of {quote(self._model)} still holds {holds}. {why}")
                self._changed.wait(deadline.left)
            return found

    def _settle(self, is_current: bool, has_version: bool) -> None:
        self._receiver.everywhere(self._note, is_current, has_version)

    def _take(self) -> bool:
        with self._taking:
            return self._update(self._stage, None if self._is_unserved else self._held, self._daemon.check_open)

    def _stage(self) -> Version:
        return self._receiver.stage(self._held.id if self._held else None)

    def _reload(self) -> None:
        """On a reader's thread, since the follower's own hears only of new versions."""
        with self._taking:
            if self._target.is_readable() or not self._version:
                return
            try:
                self._update(self._receiver.stage_again, None, lambda: None)
            except WeightSyncError as error:
                message = f"The follower's weights were replaced, and cannot be loaded again. {error}"
                raise error_of(error.code, message, error.retryable) from error
            if self._refused:
                raise self._refused[1].with_traceback(None)
            with self._changed:
                self._announced = self._version
                self._changed.notify_all()

    def _update(self, stage: Callable[[], Version], served: VersionRef | None, check: Callable[[], None]) -> bool:
        """One that is refused changes nothing, and the next version is tried afresh. False if it was only `served`."""
        receiver, everywhere = self._receiver, self._receiver.everywhere
        try:
            version = stage()
            if version == served:
                return False
            with self._without_readers(check):
                version = self._write(version)
                everywhere(self._commit, version)
        except Exception as error:
            if not receiver.offered or named(error).code in _NO_VERDICT:
                raise
            everywhere(self._refuse, receiver.offered.version, named(error))
            retry = not isinstance(error, WeightSyncError) or error.retryable or self._held is None
            self._fail(receiver.offered.version, describe(error), retry=retry)
            return True
        finally:
            receiver.everywhere_left(self._end_update)
        failure = next(filter(None, everywhere(self._announce, version)), None)
        everywhere(self._conclude, version, failure)
        if failure:
            self._fail(version, str(failure), retry=True)
        else:
            self._hold(version)
        return True

    def _without_readers(self, check: Callable[[], None]) -> AbstractContextManager[None]:
        return self._lock.write(check)

    def _write(self, version: Version) -> Version:
        """The tensors hold no version until their sums say so."""
        receiver = self._receiver
        try:
            if wrong := receiver.write():
                log.warning("%s: something else has written there. Loading them whole.", unlike(version, wrong))
                version = receiver.stage(version.id, wrong)
                if wrong := receiver.write():
                    raise mismatch(version, wrong)
        except BaseException:
            receiver.everywhere_left(self._lose)
            raise
        return version

    # Where the weights are sharded, every rank does each of these.

    def _lose(self) -> None:
        self._version = self._announced = self._held = None

    def _commit(self, version: Version) -> None:
        self._version, self._held, self._refused = version, version, None
        self._writes += 1

    def _end_update(self) -> None:
        self._target.forget()
        with self._changed:
            self._changed.notify_all()

    def _refuse(self, version: Version, error: WeightSyncError) -> None:
        self._refused = (version, error)
        log.error("Version %d of %s was not taken: %s", version.seq, quote(self._model), error)

    def _announce(self, version: Version) -> WeightSyncError | None:
        """Returns the failure of `on_version`."""
        # Warnings may have been made errors, and nobody could catch one here.
        with suppress(Warning):
            self._target.warn_of_gaps(self._model)
        self._taker = threading.current_thread()
        try:
            if self._on_version:
                self._on_version(version)
        except Exception as error:
            log.exception("on_version failed for version %d of %s", version.seq, quote(self._model))
            failure = error_of("not_serving", f"on_version raised {describe(error)}", retryable=True)
            failure.__cause__ = error
            return failure
        finally:
            self._taker = None
        return None

    def _conclude(self, version: Version, failure: WeightSyncError | None) -> None:
        self._is_served = failure is None
        self._refused = (version, failure) if failure else None

    def _note(self, is_current: bool, has_version: bool) -> None:
        """A refusal is over once the daemon has nothing else, as when a channel has left the version that failed."""
        with self._changed:
            self._announced_refusal = self._refused = None if is_current else self._refused
            self._announced = self._version if self._is_served and has_version else None
            message = f"The daemon no longer has {quote(self._model)}. The weights stay until it has again."
            self._deleted = error_of("not_found", message) if self._version and not has_version else None
            super()._settle(is_current, has_version)
