"""HTTP to the control API: finding the socket, waiting for it, and naming what goes wrong."""

import http.client
import json
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote as percent_encode
from urllib.parse import urlencode

from .._errors import BadArgumentError, NoDaemonError, StoppedError, WaitTimeoutError, WeightSyncError, error_of, quote
from .._records import camel_case

PATIENCE = 60.0
"""Seconds of silence after which a call that the daemon answers from memory is given up."""
RETRY_EVERY = 0.1
_REVISION = "2"
_SEND_BYTES = 1 << 17
_MAX_TIMER_MS = 2**31 - 1

T = TypeVar("T")


Query = Mapping[str, object]
Frames = Iterable[bytes | memoryview]


def data_folder(given: str | os.PathLike[str] | None, fallback: str | None = None) -> Path:
    return Path(given or os.environ.get("WEIGHTSYNC_DIR") or fallback or "~/.weightsync").expanduser().absolute()


def model_path(model: str, route: str) -> str:
    if not isinstance(model, str) or not model:
        raise BadArgumentError("The first argument must be the model's name, as text that is not empty.")
    return f"models/{percent_encode(model, safe='', errors='surrogatepass')}/{route}"


class Deadline:
    """`None` and infinity never come."""

    def __init__(self, seconds: float | None) -> None:
        if seconds is not None and not seconds >= 0:
            raise BadArgumentError(f"A timeout is a number of seconds, not {seconds}. None waits without limit.")
        self._at = None if seconds is None or math.isinf(seconds) else time.monotonic() + seconds

    @property
    def left(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - time.monotonic())

    @property
    def milliseconds(self) -> int:
        """What is left, as the daemon's `timeout` parameter takes it."""
        left = self.left
        return _MAX_TIMER_MS if left is None else max(1, min(_MAX_TIMER_MS, math.ceil(left * 1000)))


def _query_string(query: Query) -> str:
    wanted = {key: value for key, value in query.items() if value is not None and value is not False}
    given = {camel_case(key): "true" if value is True else value for key, value in wanted.items()}
    return "?" + urlencode(given, doseq=True, quote_via=percent_encode) if given else ""


class Daemon:
    """Every request has a connection of its own, so any thread may call, and a restarted daemon is found again."""

    def __init__(self, folder: Path, timeout: float | None) -> None:
        self.folder = folder
        self.timeout = timeout
        self.closed = threading.Event()
        self._guard = threading.Lock()
        self._open: set[socket.socket] = set()

    def close(self) -> None:
        """Ends the requests in progress, on any thread, with `StoppedError`."""
        with self._guard:
            self.closed.set()
            for connection in self._open:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def check_open(self) -> None:
        if self.closed.is_set():
            raise StoppedError("This client has been closed. Make a new one.")

    def call(self, method: str, path: str, query: Query | None = None, **options: Any) -> Any:
        """Takes the options of `request`, and returns the JSON reply."""
        with self.request(method, path, query, **options) as response:
            return json.loads(response.read())

    def get(self, path: str, query: Query | None = None) -> Any:
        return self.repeating(lambda: self.call("GET", path, query))

    def repeating(self, attempt: Callable[[], T]) -> T:
        """For calls that change nothing: tries again when the daemon goes away in the middle of one."""
        deadline = None
        while True:
            try:
                return attempt()
            except (NoDaemonError, StoppedError) as error:
                deadline = deadline or Deadline(self.timeout)
                never_reached = isinstance(error, NoDaemonError) and not error.details.get("reached")
                if never_reached or deadline.left == 0 or self.closed.wait(RETRY_EVERY):
                    raise

    @contextmanager
    def request(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        *,
        body: object = None,
        frames: Frames | None = None,
        patience: float | None = PATIENCE,
        connect_by: Deadline | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends `body` as JSON. Yields a reply whose status is 200; failures to read it get their names too."""
        target = f"/v1/{path}{_query_string(query or {})}"
        stream, headers = self._connect(connect_by or Deadline(self.timeout))
        connection = http.client.HTTPConnection("daemon")
        connection.sock = stream
        try:
            with self._guard:
                self.check_open()
                self._open.add(stream)
            stream.settimeout(patience)
            headers["Weightsync-Api"] = _REVISION
            if frames:
                headers |= {"Content-Type": "application/x-weightsync-patches", "Transfer-Encoding": "chunked"}
            connection.request(method, target, None if body is None else json.dumps(body).encode(), headers)
            if frames:
                _send_chunked(stream, frames)
            with connection.getresponse() as response:
                _check_revision(response.getheader("Weightsync-Api", "1"))
                if response.status != 200:
                    raise _refusal(response)
                yield response
        except WeightSyncError:
            raise
        except TimeoutError as cause:
            message = f"The daemon has not answered for {patience} s. Check that it is not suspended."
            raise WaitTimeoutError(message) from cause
        except (ConnectionError, http.client.HTTPException) as cause:
            self.check_open()
            message = "The daemon went away before it had answered. See its log."
            raise NoDaemonError(message, details={"reached": True}) from cause
        finally:
            with self._guard:
                self._open.discard(stream)
            # A forked child, such as a data loader's worker, would keep a socket that is merely closed open.
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _connect(self, deadline: Deadline) -> tuple[socket.socket, dict[str, str]]:
        if not hasattr(socket, "AF_UNIX"):
            raise error_of("unavailable", "The Python client needs Unix sockets. On Windows, run it in WSL.")
        while True:
            self.check_open()
            try:
                return self._connect_once()
            except PermissionError as cause:
                remedy = "Run this as the daemon's user, or use the folder of its --readers."
                raise error_of("forbidden", f"{quote(self.folder)} belongs to another user. {remedy}") from cause
            except (OSError, ValueError, KeyError, TypeError) as cause:
                if deadline.left == 0:
                    raise NoDaemonError(
                        f'No daemon is running on {quote(self.folder)}. Start one with "weightsync run", '
                        "or give its data folder to connect()."
                    ) from cause
            self.closed.wait(RETRY_EVERY)

    def _connect_once(self) -> tuple[socket.socket, dict[str, str]]:
        folder = self.folder.resolve()
        file = folder / "control.json"
        endpoint = json.loads(file.read_bytes())
        path = folder / endpoint["socket"]
        # A temporary folder that a dead daemon left may since have been made again by another user.
        if path.stat().st_uid != file.stat().st_uid:
            raise ConnectionError("The socket belongs to another user.")
        stream = socket.socket(socket.AF_UNIX)
        try:
            stream.settimeout(PATIENCE)
            stream.connect(str(path))
        except OSError:
            stream.close()
            raise
        return stream, {"Authorization": f"Bearer {endpoint['token']}"} if endpoint.get("token") else {}


def _send_chunked(stream: socket.socket, frames: Frames) -> None:
    """Joins small parts, since each write wakes the daemon. It stops once that has answered, as when it refuses."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * _SEND_BYTES)
    # `select` fails in a process that has many files open.
    answer = select.poll()
    answer.register(stream, select.POLLIN)
    waiting = bytearray()
    for part in frames:
        if len(waiting) + len(part) < _SEND_BYTES:
            waiting += part
            continue
        if answer.poll(0):
            return
        for each in (b"%x\r\n%b" % (len(waiting) + len(part), bytes(waiting)), part, b"\r\n"):
            stream.sendall(each)
        waiting.clear()
    stream.sendall((b"%x\r\n%b\r\n" % (len(waiting), bytes(waiting)) if waiting else b"") + b"0\r\n\r\n")


def _check_revision(theirs: str) -> None:
    if theirs != _REVISION:
        older = "this Python package" if theirs.isdecimal() and int(theirs) > int(_REVISION) else "the daemon"
        cause = f"The daemon and the client are of two releases, with revisions {quote(theirs)} and '{_REVISION}'"
        raise error_of("unsupported_version", f"{cause} of the API. Upgrade {older}.")


def _refusal(response: http.client.HTTPResponse) -> WeightSyncError:
    try:
        reply = json.loads(response.read())
        return error_of(reply["code"], reply["message"], reply["retryable"], reply.get("details"))
    except (ValueError, KeyError):
        return error_of("malformed", f"The daemon refused the request with HTTP status {response.status}.")
