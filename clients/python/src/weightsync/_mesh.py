"""The calls that a program makes of its daemon."""

import operator
import os
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ._bodies import Update, download, encode
from ._daemon import Daemon, Deadline, model_path
from ._errors import BadArgumentError, WaitTimeoutError, quote
from ._feed import Feed
from ._follower import Follower
from ._records import Contribution, Published, Version, VersionRef, parse_contribution, parse_version
from ._slot import DTYPES, Change
from ._target import Target
from ._weights import Framework, Weights, slots_of, tensor_maker

Selector = int | str | VersionRef
"""A `seq`, an id or its start, the name of a pin, or a version."""


def connect(dir: str | os.PathLike[str] | None = None, *, timeout: float | None = 30) -> "Mesh":
    """Finds the daemon by its data folder: by default `$WEIGHTSYNC_DIR`, or `~/.weightsync`.

    This and every later call waits up to `timeout` seconds for a daemon that is starting.
    """
    folder = Path(dir or os.environ.get("WEIGHTSYNC_DIR") or "~/.weightsync").expanduser().absolute()
    mesh = Mesh(Daemon(folder, timeout))
    mesh.status()
    return mesh


def _select(version: Selector | None) -> int | str | None:
    return version.id if isinstance(version, VersionRef) else version


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else Deadline(seconds).milliseconds


def _whole_number(step: int) -> int:
    try:
        return operator.index(step)
    except TypeError:
        raise BadArgumentError(f"A step is a whole number, not {quote(step)}.") from None


def _cast_name(dtype: object) -> str | None:
    if dtype is None:
        return None
    given = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    name = DTYPES.get(given, given.upper())
    if name not in ("BF16", "F16", "F32"):
        raise BadArgumentError(f"Floats can be cast to 'bf16', 'f16' or 'f32', not to {quote(given)}.")
    return name


class Mesh:
    """Made by `connect`. Any thread may use it. Durations are in seconds."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()

    def status(self) -> dict[str, Any]:
        """What `weightsync status --json` prints."""
        return dict(self._get("status"))

    def publish(
        self,
        model: str,
        weights: Weights,
        *,
        step: int | None = None,
        dtype: object = None,
        wait: bool = False,
        wait_for: int | Sequence[str] | None = None,
        timeout: float | None = None,
        expect: Selector | None = None,
        partial: bool = False,
        ignore: Sequence[str] = (),
        new_layout: bool = False,
        allow_non_finite: bool = False,
        metadata: Mapping[str, str] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> Published:
        """Makes `weights` the next version. They must not change until this returns.

        `dtype` casts the floats. `wait` waits for the followers that are online. `expect` fails with
        `HeadMovedError` unless it is the head, and 0 expects none. `partial` keeps the tensors that are not given.
        """
        path = model_path(model, "versions")
        cast = _cast_name(dtype)
        slots = slots_of(weights, writing=False)
        if not slots:
            raise BadArgumentError("There are no tensors to publish.")
        # Casting f32 here halves what leaves the device. The daemon casts the rest, and rounds f64 only once.
        dtypes = {name: cast for name, slot in slots.items() if cast and slot.dtype == "F32"}
        query = {
            "step": None if step is None else _whole_number(step),
            "dtype": cast,
            "wait": bool(wait),
            "wait_for": wait_for,
            "timeout": _milliseconds(timeout),
            "expect": _select(expect),
            "partial": bool(partial),
            "ignore": ignore or None,
            "new_layout": bool(new_layout),
            "allow_non_finite": bool(allow_non_finite),
        }
        body = encode(slots, dtypes, metadata, files)
        return parse_version(Published, self._daemon.call("POST", path, query, body=body, patience=None))

    def follow(
        self,
        model: str,
        weights: Weights,
        *,
        on_version: Callable[[Version], object] | None = None,
        partial: bool = False,
    ) -> Follower:
        """Keeps `weights` at the live version, in place. If there is one already, they hold it on return.

        `on_version` runs on the follower's thread after each update, once the lock is free and before the daemon is
        told. `partial` takes the names that both sides have.
        """
        self._daemon.check_open()
        follower = Follower(self._daemon, model, Target(weights, partial=partial), on_version)
        self._followers.add(follower)
        follower._await_start()
        return follower

    def updates(
        self, model: str, *, framework: Framework | None = None
    ) -> Generator[tuple[Version, dict[str, Any]], None, None]:
        """Yields the live version with every tensor, then later ones with the tensors that changed, each whole.

        A version counts as held once the next is asked for. The tensors are the caller's to keep: torch's on the
        CPU if the process has imported torch, and else NumPy's.
        """
        self._daemon.check_open()
        feed = Feed(self._daemon, model, "weights")
        self._feeds.add(feed)
        return self._updates(feed, tensor_maker(framework))

    def load(
        self,
        model: str,
        weights: Weights,
        *,
        at: Selector | None = None,
        keep_local: bool = False,
        partial: bool = False,
        timeout: float | None = 30,
    ) -> Version:
        """Copies the live version, or the retained one `at`, into `weights`, once.

        `keep_local` skips the tensors that the round policy excludes. `timeout` is the wait for a first version.
        """
        deadline = Deadline(timeout)
        slots_of(weights, writing=True)

        def fetch() -> Update:
            # The download's own refusal says more: it names the models that the node has.
            with suppress(WaitTimeoutError):
                query = {"version": 1, "timeout": deadline.milliseconds}
                self._daemon.call("GET", model_path(model, "wait"), query, patience=None)
            return download(self._daemon, model, "weights", at=_select(at))

        update = self._daemon.repeating(fetch)
        exclude = self._get(model_path(model, "round"))["policy"]["exclude"] if keep_local else ()
        Target(weights, partial=partial, exclude=exclude).stage(update)()
        return update.version

    def contribute(
        self,
        model: str,
        weights: Weights,
        *,
        base: Selector,
        samples: float = 1,
        wait: bool = False,
        timeout: float | None = None,
        partial: bool = False,
    ) -> Contribution:
        """Offers `weights`, trained from `base`, to the next merge. Floats are cast to the model's dtypes.

        `wait` returns once they are merged, and raises the writer's refusal. `partial` offers only what is given.
        """
        slots = slots_of(weights, writing=False)
        dtypes = {
            spec["name"]: spec["dtype"]
            for spec in self._get(model_path(model, "layout"))["tensors"]
            if spec["name"] in slots and slots[spec["name"]].converts(spec["dtype"])
        }
        query = {
            "base": _select(base),
            "samples": float(samples),
            "wait": bool(wait),
            "timeout": _milliseconds(timeout),
            "partial": bool(partial),
        }
        path = model_path(model, "contributions")
        return parse_contribution(self._daemon.call("POST", path, query, body=encode(slots, dtypes), patience=None))

    def close(self) -> None:
        """Closes its followers, ends its `updates` loops, and cancels calls in progress. The daemon goes on."""
        self._daemon.close()
        for feed in list(self._feeds):
            feed.daemon.close()
        for follower in list(self._followers):
            follower.close()

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, path: str) -> Any:
        return self._daemon.repeating(lambda: self._daemon.call("GET", path))

    def _updates(
        self, feed: Feed, make: Callable[[Change], Any]
    ) -> Generator[tuple[Version, dict[str, Any]], None, None]:
        with closing(feed.updates(Deadline(self._daemon.timeout))) as updates:
            for update in updates:
                if update:
                    yield update.version, update.tensors(make)
                    update.changes.clear()
                    feed.hold(update.version)
