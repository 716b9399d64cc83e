"""Shared memory that carries an upload's tensors to the daemon. docs/control-api.md has the protocol."""

import json
import mmap
import os
import re
import select
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException

import numpy as np

from ._daemon import Daemon
from ._errors import NoDaemonError, WeightSyncError
from ._slot import Array
from ._warnings import log

_FOLDER = "/dev/shm"


def _map(name: str, size: int) -> mmap.mmap:
    """The daemon may be another user's, so it can name only a new, empty file of its own kind."""
    if not re.fullmatch(r"weightsync-[0-9a-f-]+", name):
        raise OSError(f"{name!r} is no name of a ring")
    path = os.path.join(_FOLDER, name)
    file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    try:
        if os.fstat(file).st_size:
            raise OSError(f"{path} is in use")
        os.unlink(path)
        # A write to a page that the file system has no room for would kill the process.
        os.posix_fallocate(file, 0, size)
        return mmap.mmap(file, size)
    finally:
        os.close(file)


class Ring:
    """It lasts as long as the request that opened it."""

    def __init__(self, daemon: Daemon) -> None:
        with ExitStack() as stack:
            self._events = stack.enter_context(daemon.request("POST", "rings", patience=None))
            facts = json.loads(self._events.readline())
            self.name: str = facts["name"]
            shape = (facts["segments"], facts["segmentBytes"])
            self._segments = np.frombuffer(_map(self.name, shape[0] * shape[1]), np.uint8).reshape(shape)
            self.close = stack.pop_all().close
        self._untaken = 0

    def carry(self, chunks: Iterable[Array]) -> Iterator[bytes]:
        """Copies the chunks in, and yields what says so. It ends early if the daemon wants no more."""
        count, size = self._segments.shape
        turn = filled = 0
        for chunk in chunks:
            while len(chunk):
                if self._untaken == count and not self._await_taken():
                    return
                part, chunk = chunk[: size - filled], chunk[size - filled :]
                np.copyto(self._segments[turn % count, filled : filled + len(part)], part)
                filled += len(part)
                if filled == size:
                    turn, filled = turn + 1, 0
                    self._untaken += 1
                    yield size.to_bytes(4, "little")
        if filled:
            self._untaken += 1
            yield filled.to_bytes(4, "little")

    def is_reusable(self) -> bool:
        """Between uploads: all that it carried was taken, and the daemon has not ended it since."""
        while self._untaken:
            if not self._await_taken():
                return False
        # `select` fails in a process that has many files open.
        poll = select.poll()
        poll.register(self._events, select.POLLIN)
        return not poll.poll(0)

    def _await_taken(self) -> bool:
        with suppress(OSError, HTTPException, ValueError):
            if json.loads(self._events.readline())["event"] == "taken":
                self._untaken -= 1
                return True
        self.close()
        return False


class Rings:
    """Keeps one ring between uploads. Those that run beside it get their own."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._guard = threading.Lock()
        self._idle: dict[int, Ring] = {}
        """By process, since a forked child must leave its parent's alone."""

    @contextmanager
    def lend(self) -> Iterator[Ring | None]:
        """None where the daemon has no rings, or shares no memory with this process, or that is full."""
        ring = self._reuse() or self._open()
        try:
            yield ring
            with self._guard:
                if ring and not self._daemon.closed.is_set() and self._idle.setdefault(os.getpid(), ring) is ring:
                    ring = None
        finally:
            if ring:
                ring.close()

    def close(self) -> None:
        if ring := self._take_idle():
            ring.close()

    def _take_idle(self) -> Ring | None:
        with self._guard:
            return self._idle.pop(os.getpid(), None)

    def _reuse(self) -> Ring | None:
        ring = self._take_idle()
        if ring and not ring.is_reusable():
            ring.close()
            return None
        return ring

    def _open(self) -> Ring | None:
        try:
            return Ring(self._daemon)
        except (OSError, ValueError, WeightSyncError) as error:
            # The upload would only wait as long again.
            if isinstance(error, NoDaemonError) and not error.details.get("reached"):
                raise
            log.info("Uploading through the socket, which is slower than shared memory: %s", error)
            return None
