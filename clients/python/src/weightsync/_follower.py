"""Keeps the caller's tensors at the daemon's live version, from a thread of its own."""

import atexit
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from ._bodies import Update, download_file
from ._channels import Promoted
from ._daemon import Daemon, Deadline, model_path
from ._errors import (
    BadArgumentError,
    BadTensorError,
    NotFoundError,
    NotServingError,
    StoppedError,
    WaitTimeoutError,
    WeightSyncError,
    describe,
    error_of,
    quote,
)
from ._feed import Feed
from ._lock import ReadWriteLock
from ._records import Version, VersionRef, parse_version
from ._target import Target
from ._warnings import log
from ._weights import forget_casts

LOCK_PATIENCE = 5.0

_Goal = int | VersionRef
"""At least that `seq`, or that very version."""


def _ends_wait(refused: VersionRef, goal: _Goal) -> bool:
    return refused.seq >= goal if isinstance(goal, int) else refused == goal


def _named(error: Exception) -> WeightSyncError:
    if isinstance(error, WeightSyncError):
        return error
    named = WeightSyncError(f"The update failed with {type(error).__name__}: {error}")
    named.__cause__ = error
    return named


class Follower:
    """Made by `Mesh.follow`. It runs until it is closed, or the process exits."""

    _feed_class = Feed

    def __init__(
        self, daemon: Daemon, model: str, target: Target, on_version: Callable[[Version], object] | None
    ) -> None:
        self._feed = self._feed_class(daemon, model, "changes", tree=target.adopting is None, lends=True)
        self._daemon = self._feed.daemon
        self._target = target
        self._on_version = on_version
        self._lock = ReadWriteLock(LOCK_PATIENCE)
        self._taking = threading.RLock()
        self._taker: threading.Thread | None = None
        self._writes = 0
        self._reader = threading.local()
        self._changed = threading.Condition()
        self._version: Version | None = None
        self._announced: Version | None = None
        """`_version`, once `on_version` has run and the daemon has been told."""
        self._refused: tuple[VersionRef, WeightSyncError] | None = None
        self._announced_refusal: tuple[VersionRef, WeightSyncError] | None = None
        """`_refused`, once the daemon has been told."""
        self._is_served = False
        """Whether `on_version` has succeeded for `_version`."""
        self._deleted: WeightSyncError | None = None
        self._ended: WeightSyncError | None = None
        self._attached = False
        self._thread = threading.Thread(
            target=self._run, args=(Deadline(daemon.timeout),), name="weightsync-follower", daemon=True
        )
        # A thread that is still inside torch when the interpreter shuts down aborts the process.
        atexit.register(self.close)
        self._thread.start()

    @property
    def version(self) -> Version | None:
        """What the tensors hold. Outside `read()` it may change at any time."""
        return self._version

    @property
    def error(self) -> WeightSyncError | None:
        """Why it is not keeping up, if it is not."""
        refused = self._refused
        return self._ended or self._feed.problem or (refused[1] if refused else self._deleted)

    @property
    def unwritten(self) -> list[str]:
        """With `partial`: the caller's tensors that the version lacks."""
        return list(self._target.unwritten)

    @property
    def unused(self) -> list[str]:
        """The version's tensors, of the files that are followed, that the caller has no place for."""
        return list(self._target.unused)

    @contextmanager
    def read(self, timeout: float | None = None) -> Iterator[Version]:
        """Keeps updates out during the block. Waits for a first version, and for weights that must be loaded again."""
        deadline = Deadline(timeout)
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
                self._wait(lambda: self._version, 0, deadline)
            elif reloaded:
                raise BadTensorError("Something keeps overwriting the follower's weights. Treat them as read-only.")
            else:
                self._reload()
                reloaded = True

    def wait_for(self, version: int | VersionRef, timeout: float | None = None) -> Version:
        """Waits for at least that `seq`, or for that version or a descendant. Returns the version that is held.

        A channel may go backwards, so for what `promote` returned it waits for that very version.
        """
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

    def close(self) -> None:
        """Detaches from the daemon. The tensors keep the version that they hold, and `read()` still works."""
        self._daemon.close()
        self._lock.wake()
        if threading.current_thread() not in (self._thread, self._taker):
            self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _await_start(self) -> None:
        """Returns once it is attached, and holds the daemon's version if that has one."""
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._attached or self._ended)
                if not self._version and (error := self._refused[1] if self._refused else self._ended):
                    raise error
        except BaseException:
            self.close()
            raise

    def _is_readable(self) -> bool:
        return self._target.is_readable()

    def _wait_for_descendant(self, version: VersionRef, held: Version, deadline: Deadline) -> Version:
        # Only the daemon knows what descends from what.
        query = {"version": version.id, "timeout": deadline.milliseconds}
        path = model_path(self._feed.model, "wait")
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
                if refused and refused is self._refused and _ends_wait(refused[0], goal):
                    raise refused[1].with_traceback(None)
                if self._ended:
                    raise self._ended.with_traceback(None)
                if deadline.left == 0:
                    holds = f"version {self._version.seq}" if self._version else "no version"
                    why = self.error or 'See "weightsync status".'
                    raise WaitTimeoutError(f"The follower of {quote(self._feed.model)} still holds {holds}. {why}")
                self._changed.wait(deadline.left)
            return found

    def _run(self, first_by: Deadline) -> None:
        ended: WeightSyncError = StoppedError("The follower has been closed. Call follow() again.")
        try:
            self._follow(first_by)
        except Exception as error:
            ended = _named(error)
            log.error("No longer following %s: %s", quote(self._feed.model), ended)
        finally:
            with self._changed:
                self._ended = ended
                self._changed.notify_all()

    def _follow(self, first_by: Deadline) -> None:
        with closing(self._feed.updates(first_by)) as updates:
            for update in updates:
                if update:
                    self._take(update)
                    update.changes.clear()
                self._settle(update is None, self._feed.has_version)

    def _settle(self, is_current: bool, has_version: bool) -> None:
        """It `is_current` if the daemon has nothing else for it, as when a channel has left a version that failed."""
        with self._changed:
            self._attached = True
            self._announced_refusal = self._refused = None if is_current else self._refused
            self._announced = self._version if self._is_served and has_version else None
            self._deleted = None
            if self._version and not has_version:
                message = f"The daemon no longer has {quote(self._feed.model)}. The weights stay until it has again."
                self._deleted = NotFoundError(message)
            self._changed.notify_all()

    def _reload(self) -> None:
        """On a reader's thread, since the follower's own hears only of new versions."""
        with self._taking:
            if self._target.is_readable():
                return
            log.warning("The weights that follow %s were replaced, and are loaded again.", quote(self._feed.model))
            try:
                update = self._feed.fetch(None)
            except WeightSyncError as error:
                message = f"The follower's weights were replaced, and cannot be loaded again. {error}"
                raise error_of(error.code, message, error.retryable) from error
            self._take(update)
            if self._refused:
                raise self._refused[1].with_traceback(None)
            with self._changed:
                self._announced = self._version
                self._changed.notify_all()

    def _take(self, update: Update) -> None:
        with self._taking:
            self._taker = threading.current_thread()
            try:
                self._apply(update)
            finally:
                self._taker = None

    def _apply(self, update: Update) -> None:
        """An update that is refused changes nothing, and the next version is tried afresh."""
        try:
            try:
                follows = update.complete or update.since == self._version
                version = self._write(update if follows else self._feed.fetch(None))
            except Exception:
                if update.complete:
                    raise
                # Whole tensors need no room on the device, and mend a write that failed halfway.
                version = self._write(self._feed.fetch(None))
        except Exception as error:
            if not self._daemon.closed.is_set():
                self._refused = (update.version, _named(error))
                log.error("Version %d of %s was not taken: %s", update.version.seq, quote(self._feed.model), error)
                retry = not isinstance(error, WeightSyncError) or error.retryable
                self._feed.fail(update.version, describe(error), retry=retry)
            return
        failure = self._tell(version)
        self._conclude(version, failure)
        self._report(version, failure)

    def _conclude(self, version: Version, failure: WeightSyncError | None) -> None:
        self._is_served = failure is None
        self._refused = (version, failure) if failure else None

    def _report(self, version: Version, failure: WeightSyncError | None) -> None:
        if failure:
            self._feed.held = version
            self._feed.fail(version, str(failure), retry=True)
        else:
            self._feed.hold(version)

    def _tell(self, version: Version) -> WeightSyncError | None:
        """Returns the failure of `on_version`."""
        # Warnings may have been made errors, and nobody could catch one here.
        with suppress(Warning):
            self._target.warn_of_gaps(self._feed.model)
        if self._on_version:
            try:
                self._on_version(version)
            except Exception as error:
                log.exception("on_version failed for version %d of %s", version.seq, quote(self._feed.model))
                failure = NotServingError(f"on_version raised {describe(error)}")
                failure.__cause__ = error
                return failure
        return None

    def _write(self, update: Update) -> Version:
        self._daemon.check_open()
        write = self._target.stage(update, partial(download_file, self._daemon, self._feed.model))
        with self._lock.write(self._daemon.check_open):
            try:
                write()
            except BaseException:
                self._version = self._announced = self._feed.held = None
                raise
            self._version, self._refused = update.version, None
            self._writes += 1
        with self._changed:
            self._changed.notify_all()
        return update.version
