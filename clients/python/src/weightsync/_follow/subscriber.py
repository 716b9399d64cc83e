"""A client's attachment to a model: a thread that hears of versions, takes them, and tells the daemon how that went."""

import atexit
import json
import os
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from typing import TypeVar

from .._control.daemon import RETRY_EVERY, Daemon, Deadline, model_path
from .._errors import NoDaemonError, NotFoundError, StoppedError, WaitTimeoutError, WeightSyncError, log, named, quote
from .._records import VersionRef

S = TypeVar("S", bound="Subscriber")

_MAX_RETRY_DELAY = 5.0
_MAX_CAUSE = 1000


class Subscriber:
    """Under `follow`, `updates` and `subscribe`. It attaches again whenever the daemon's event stream ends."""

    _kind: str
    _remedy: str
    _lag_patience = 5.0

    def __init__(self, daemon: Daemon, model: str) -> None:
        # Its own, so that it closes alone. A request never waits for a daemon: a new one must be attached to first.
        self._daemon = Daemon(daemon.folder, timeout=0)
        self._model, self._events, self._client = model, model_path(model, "events"), ""
        self._held: VersionRef | None = None
        """What the next update is relative to."""
        self._is_unserved = False
        """Whether `_held` has failed all the same, and so is to be taken again."""
        self._problem: WeightSyncError | None = None
        """Why it is not attached."""
        self._heard = (0, 0)
        """The `seq` that the daemon was last asked about, and its lag."""
        self._changed = threading.Condition()
        self._has_answer, self._pid = False, os.getpid()
        self._ended: WeightSyncError | None = None
        self._thread = threading.Thread(
            target=self._run, args=(Deadline(daemon.timeout),), name=f"weightsync-{self._kind}", daemon=True
        )

    @property
    def lag(self) -> int:
        """By how many versions it is behind the newest that it has heard of, or that of its node's channel or hold."""
        self._check_process()
        held = self._last_held() or VersionRef(0, "")
        seq, lag = self._ask_lag(held)
        return max(0, lag - abs(held.seq - seq))

    def close(self) -> None:
        """Detaches from the daemon. A forked child leaves its parent's attachment alone."""
        if self._pid != os.getpid():
            return
        self._daemon.close()
        if self._wake() and self._thread.ident:
            self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            cause = f"This {self._kind} was made before a fork, and its thread runs only in the parent."
            raise StoppedError(f"{cause} In each child, connect() anew. {self._remedy}")

    def _last_held(self) -> VersionRef | None:
        return self._held

    def _ask_lag(self, held: VersionRef) -> tuple[int, int]:
        """Events would come too late, since nobody reads them during an update."""
        heard = self._heard
        with suppress(NoDaemonError, StoppedError, WaitTimeoutError):
            query = {"seq": held.seq, "id": held.id}
            reply = self._daemon.call("GET", model_path(self._model, "lag"), query, patience=self._lag_patience)
            heard = self._heard = (held.seq, reply["lag"])
        return heard

    def _take(self) -> bool:
        """Takes the live version, and ends with `_hold` or `_fail`. False if that is still `_held`, and served."""
        raise NotImplementedError

    def _settle(self, is_current: bool, has_version: bool) -> None:
        """After each event. It `is_current` if the daemon had nothing else for it."""
        with self._changed:
            self._has_answer = True
            self._changed.notify_all()

    def _wake(self) -> bool:
        """On closing. Says whether the calling thread can wait for the subscriber's."""
        with self._changed:
            self._changed.notify_all()
        return threading.current_thread() is not self._thread

    def _why_not_started(self) -> WeightSyncError | None:
        return self._ended

    def _start(self) -> None:
        """Returns once it is attached, and has taken the daemon's version if that has one."""
        # A thread that is still inside torch when the interpreter shuts down aborts the process.
        atexit.register(self.close)
        try:
            self._thread.start()
            with self._changed:
                self._changed.wait_for(lambda: self._has_answer or self._ended)
                if error := self._why_not_started():
                    raise error
        except BaseException:
            self.close()
            raise

    def _run(self, first_by: Deadline) -> None:
        ended: WeightSyncError = StoppedError(f"The {self._kind} has been closed. {self._remedy}")
        try:
            self._follow(first_by)
        except Exception as error:
            ended = named(error)
            log.error("No longer following %s: %s", quote(self._model), ended)
        finally:
            with self._changed:
                self._ended = ended
                self._changed.notify_all()

    def _follow(self, deadline: Deadline) -> None:
        """Until it is closed. `deadline` bounds the wait for the first answer."""
        delay = RETRY_EVERY
        while True:
            try:
                with closing(self._announcements(deadline)) as announcements:
                    for announced in announcements:
                        is_current = not announced or self._catch_up(announced)
                        deadline, delay, self._problem = Deadline(None), RETRY_EVERY, None
                        self._settle(is_current, bool(announced))
            except WeightSyncError as error:
                if self._daemon.closed.is_set():
                    return
                if not (error.retryable or isinstance(error, NotFoundError)) or deadline.left == 0:
                    raise
                log.warning("Attaching to %s again: %s", quote(self._model), error)
                self._problem = error
            if self._daemon.closed.wait(delay):
                return
            delay = min(delay * 2, _MAX_RETRY_DELAY)

    def _announcements(self, connect_by: Deadline) -> Generator[str | None, None, None]:
        """The id of the live version, or None while there is none."""
        with self._daemon.request("GET", self._events, connect_by=connect_by) as stream:
            while (line := stream.readline()).endswith(b"\n"):
                event = json.loads(line)
                if event["event"] == "attached":
                    self._client = event["client"]
                    if not event["version"]:
                        # A node that leaves this model out would stay silent for ever, but refuses to wait for it.
                        with suppress(WaitTimeoutError):
                            self._daemon.call("GET", model_path(self._model, "wait"), {"version": 1, "timeout": 1})
                if event["event"] in ("attached", "version", "deleted"):
                    yield event["version"]["id"] if event.get("version") else None
        raise NoDaemonError("The daemon went away. See its log.", details={"reached": True})

    def _catch_up(self, announced: str) -> bool:
        """Says whether it was current. An event may be older than what the last download brought."""
        if (self._held is None or self._is_unserved or announced != self._held.id) and self._take():
            return False
        if held := self._held:
            self._put(held)
        return True

    def _hold(self, version: VersionRef) -> None:
        """If the daemon has gone, the next one is told on attaching."""
        self._held, self._is_unserved = version, False
        self._tell(version)

    def _fail(self, version: VersionRef, cause: str, *, retry: bool) -> None:
        """Says why the version is not served. With `retry`, the daemon announces it again after a back-off."""
        self._is_unserved = self._is_unserved or version == self._held
        message = f"A Python client (pid {os.getpid()}) did not load version {version.seq}. {cause[:_MAX_CAUSE]}"
        self._tell(version, "/failure", message=message, lost=self._held is None or self._is_unserved, retry=retry)

    def _tell(self, version: VersionRef, route: str = "", **facts: object) -> None:
        with suppress(NoDaemonError, NotFoundError, StoppedError):
            try:
                self._put(version, route, **facts)
            except WaitTimeoutError as error:
                log.warning("The daemon was not told of version %d: %s", version.seq, error)

    def _put(self, version: VersionRef, route: str = "", **facts: object) -> None:
        self._daemon.call("PUT", f"clients/{self._client}{route}", body={"seq": version.seq, "id": version.id, **facts})
