"""A client's attachment to a model: the daemon's event stream, opened again whenever it ends."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace

from ._bodies import Scratch, Update, download
from ._daemon import RETRY_EVERY, Body, Daemon, Deadline, model_path
from ._errors import NoDaemonError, NotFoundError, StoppedError, WaitTimeoutError, WeightSyncError, quote
from ._records import VersionRef
from ._warnings import log

_MAX_RETRY_DELAY = 5.0
_MAX_CAUSE = 1000


class Feed:
    def __init__(self, daemon: Daemon, model: str, route: str, tree: bool, lends: bool = False) -> None:
        """One that `lends` reuses the memory of its updates."""
        # Its own, so that it closes alone. A request never waits for a daemon: a new one must be attached to first.
        self.daemon = Daemon(daemon.folder, timeout=0)
        self.model = model
        self.held: VersionRef | None = None
        """What the next update is relative to."""
        self.problem: WeightSyncError | None = None
        """Why it is not attached."""
        self.has_version = False
        """Whether the daemon has one, as last heard."""
        self.is_unserved = False
        """Whether `held` has failed all the same, and so is to be taken again."""
        self._events = model_path(model, "events")
        self._route = route
        self._tree = tree or None
        self._client = ""
        self._scratch = Scratch() if lends else None

    def updates(self, first_by: Deadline) -> Generator[Update | None, None, None]:
        """Yields until closed: an update when the daemon has another version than `held`, and else None.

        A consumer that has taken an update calls `hold` or `fail`. `first_by` bounds the wait for the first answer.
        """
        delay = RETRY_EVERY
        deadline = first_by
        while True:
            try:
                for update in self._attached(deadline):
                    deadline, delay, self.problem = Deadline(None), RETRY_EVERY, None
                    yield update
            except WeightSyncError as error:
                if self.daemon.closed.is_set():
                    return
                if not (error.retryable or isinstance(error, NotFoundError)) or deadline.left == 0:
                    raise
                log.warning("Attaching to %s again: %s", quote(self.model), error)
                self.problem = error
            if self.daemon.closed.wait(delay):
                return
            delay = min(delay * 2, _MAX_RETRY_DELAY)

    def fetch(self, since: VersionRef | None) -> Update:
        """If it lends, an update that is not complete is valid only until the next such is fetched."""
        query = {"since": since.id if since else None, "tree": self._tree}
        update = download(self.daemon, self.model, self._route, self._scratch, **query)
        return replace(update, since=since)

    def hold(self, version: VersionRef) -> None:
        """If the daemon has gone, the next one is told on attaching."""
        self.held, self.is_unserved = version, False
        self._tell(version)

    def fail(self, version: VersionRef, cause: str, *, retry: bool) -> None:
        """Says why the version is not served. With `retry`, the daemon announces it again after a back-off."""
        self.is_unserved = self.is_unserved or version == self.held
        message = f"A Python client (pid {os.getpid()}) did not load version {version.seq}. {cause[:_MAX_CAUSE]}"
        self._tell(version, "/failure", message=message, lost=self.held is None or self.is_unserved, retry=retry)

    def _tell(self, version: VersionRef, route: str = "", **facts: object) -> None:
        with suppress(NoDaemonError, NotFoundError, StoppedError):
            try:
                self._report(version, route, **facts)
            except WaitTimeoutError as error:
                log.warning("The daemon was not told of version %d: %s", version.seq, error)

    def _report(self, version: VersionRef, route: str = "", **facts: object) -> None:
        text = json.dumps({"seq": version.seq, "id": version.id, **facts}).encode()
        self.daemon.call("PUT", f"clients/{self._client}{route}", body=Body(len(text), [text]))

    def _attached(self, connect_by: Deadline) -> Iterator[Update | None]:
        with self.daemon.request("GET", self._events, connect_by=connect_by) as stream:
            while (line := stream.readline()).endswith(b"\n"):
                event = json.loads(line)
                if event["event"] == "attached":
                    self._client = event["client"]
                    if not event["version"]:
                        self._check_followed()
                if event["event"] in ("attached", "version", "deleted"):
                    self.has_version = bool(event.get("version"))
                    yield self._catch_up(event["version"]["id"]) if self.has_version else None
        raise NoDaemonError("The daemon went away. See its log.", details={"reached": True})

    def _check_followed(self) -> None:
        """A node that leaves this model out would stay silent for ever, but it refuses to wait for it."""
        with suppress(WaitTimeoutError):
            self.daemon.call("GET", model_path(self.model, "wait"), {"version": 1, "timeout": 1})

    def _catch_up(self, announced: str) -> Update | None:
        held = self.held
        if held is None:
            return self.fetch(None)
        if self.is_unserved:
            return self.fetch(held)
        # An event may be older than what the last fetch brought.
        if announced != held.id and (update := self.fetch(held)).version != held:
            return update
        self._report(held)
        return None
