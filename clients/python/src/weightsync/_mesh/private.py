"""A daemon that lives as long as this process."""

import atexit
import json
import logging
import os
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import weightsync_daemon

from .._control.daemon import Daemon, Deadline
from .._errors import BadArgumentError, NoDaemonError, WaitTimeoutError, WeightSyncError, error_of, log
from .mesh import Mesh

# The pipe closes even if Python is killed. $0 is a temporary folder to remove, or empty.
_KEEPER = """
exec 3<&0
"$@" </dev/null 3<&- &
daemon=$!
(read -r _ <&3; kill "$daemon") >/dev/null 2>&1 &
watcher=$!
wait "$daemon"
status=$?
kill "$watcher" 2>/dev/null
[ -z "$0" ] || rm -rf -- "$0"
exit "$status"
"""
_LEVELS = {"debug": logging.DEBUG, "warn": logging.WARNING, "error": logging.ERROR}


def _flags(settings: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            flags += [f"--{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    return flags


class _Process:
    def __init__(self, command: Sequence[str], temporary: str, secrets: Mapping[str, str | None]) -> None:
        # Those are meant for the machine's own daemon.
        env = {name: value for name, value in os.environ.items() if not name.startswith("WEIGHTSYNC_")}
        self._owner = os.getpid()
        self._settled = threading.Event()
        self._is_ready = False
        self._failure: WeightSyncError | None = None
        self._said: deque[str] = deque(maxlen=5)
        # In a session of its own, so that interrupting a notebook's cell does not stop it.
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, temporary, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=env | {name: value for name, value in secrets.items() if value is not None},
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_log, name="weightsync-daemon-log", daemon=True)
        self._reader.start()

    def await_ready(self, deadline: Deadline) -> None:
        if not self._settled.wait(deadline.left):
            raise WaitTimeoutError("The daemon has not started in time. Give start() a longer `timeout`.")
        if not self._is_ready:
            said = " ".join(self._said)
            if self._process.wait() == 2 and not self._failure:
                raise BadArgumentError(f'"weightsync run" refused its settings: {said}')
            raise self._failure or NoDaemonError(f"The daemon did not start: {said}")

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        assert self._process.stdin
        # A line, since a forked child may keep the pipe open.
        with suppress(OSError, ValueError), self._process.stdin as pipe:
            pipe.write(b"\n")
        self._process.wait()

    def raise_failure(self) -> None:
        """Once it has stopped: raises what it failed with, such as an archive that lacks its last version."""
        if os.getpid() != self._owner:
            return
        # A command that the daemon has left running may keep the log open.
        self._reader.join(1)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _read_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe, open(pipe.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                self._hear(line.strip())
        self._settled.set()

    def _hear(self, line: str) -> None:
        try:
            entry = dict(json.loads(line))
        except (ValueError, TypeError):
            entry = {"message": line}
        entry = entry["error"] | {"event": "failed"} if "error" in entry else entry
        self._said.append(entry.get("message", line))
        log.getChild("daemon").log(_LEVELS.get(entry.get("level", ""), logging.INFO), "%s", self._said[-1])
        if entry.get("event") == "failed":
            self._failure = error_of(entry["code"], entry["message"], entry["retryable"])
        if entry.get("event") == "ready":
            self._is_ready = True
            self._settled.set()


class _PrivateMesh(Mesh):
    def __init__(self, daemon: Daemon, baseline: str, process: _Process) -> None:
        super().__init__(daemon, baseline)
        self._process = process
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        try:
            super().close()
        finally:
            self._process.stop()
        self._process.raise_failure()


def start(
    dir: str | os.PathLike[str] | None = None,
    *,
    join: str | None = None,
    via: str | Sequence[str] | None = None,
    proxy: str | None = None,
    archive: str | os.PathLike[str] | None = None,
    ephemeral: bool | None = None,
    command: str | os.PathLike[str] | Sequence[str] | None = None,
    timeout: float | None = 60,
    baseline: Literal["host", "device"] = "host",
    **settings: object,
) -> Mesh:
    """Runs a daemon until the mesh is closed or this process ends, however it ends.

    Without `dir` its data folder is temporary. `join` is a ticket, and `via` a "HOST:PORT" or a wss:// URL at which to
    look for members, or several. `proxy` is an HTTP proxy for WebSockets and S3. `archive` is a folder or
    "s3://BUCKET/PREFIX": closing the mesh finishes a writer's copy, and raises if that fails. The others forget an
    `ephemeral` member when it stops; by default that is one that joins with a temporary folder. `settings` are the
    flags of `weightsync run`, as in `max_memory="2GiB"` or `model=["a", "b"]`. It listens on loopback, unless it has
    `via` or `listen`.
    `baseline` is as for `connect`. `command` runs in place of the package's own `weightsync`.
    """
    deadline = Deadline(timeout)
    words = [os.fspath(command)] if isinstance(command, str | os.PathLike) else command or weightsync_daemon.command()
    temporary = "" if dir else tempfile.mkdtemp(prefix="weightsync-")
    folder = Path(dir or temporary).expanduser().absolute()
    if ephemeral is None:
        ephemeral = bool(temporary and (join or settings.get("join_file")))
    # Those who look for each other by a name must be found there too.
    places = {"listen": None if via else "127.0.0.1:0", "via": via, "archive": archive}
    flags = _flags({**places, "ephemeral": ephemeral or None, **settings})
    secrets = {"WEIGHTSYNC_JOIN": join, "WEIGHTSYNC_PROXY": proxy}
    process = _Process([*words, "run", "--json", f"--dir={folder}", *flags], temporary, secrets)
    try:
        process.await_ready(deadline)
        return _PrivateMesh(Daemon(folder, timeout), baseline, process)
    except BaseException:
        process.stop()
        raise
