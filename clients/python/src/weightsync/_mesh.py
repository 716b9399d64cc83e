"""The calls that a program makes of its daemon."""

import operator
import os
import re
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ._bodies import Update, download, download_file, encode
from ._daemon import Daemon, Deadline, model_path
from ._errors import BadArgumentError, NotFoundError, WaitTimeoutError, quote
from ._feed import Feed
from ._follower import Follower
from ._offer import Head, offer_of, saved_files
from ._records import Contribution, Loaded, Published, Version, VersionRef, parse_contribution, parse_version
from ._slot import DTYPES, Change
from ._target import Target
from ._weights import Framework, Weights, check_writable, forget_casts, tensor_maker

Selector = int | str | VersionRef
"""A `seq`, an id or its start, the name of a pin, or a version."""

_MAY_BE_SPARED = re.compile("scale|absmax|amax|quant_map")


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
        tokenizer: Any = None,
        keep_dtype: Sequence[str] = (),
        subfolder: str | None = None,
    ) -> Published:
        """Makes `weights` the next version. They must not change until this returns.

        A library's object brings its config, and `tokenizer` its files. `dtype` casts the floats, but for those that
        `keep_dtype` matches. `wait` waits for the followers that are online. `expect` fails with
        `HeadMovedError` unless it is the head, and 0 expects none. `partial` keeps the tensors that are not given.
        """
        path = model_path(model, "versions")
        cast = _cast_name(dtype)
        keep = [keep_dtype] if isinstance(keep_dtype, str) else list(keep_dtype)
        if keep and not cast:
            raise BadArgumentError("`keep_dtype` needs `dtype`.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise BadArgumentError(
                "`tokenizer` must have save_pretrained(), as Transformers' tokenizers and processors do."
            )
        head = None
        if not new_layout:
            with suppress(NotFoundError):
                head = self._head(model)
        offer = offer_of(weights, head, subfolder)
        dtypes = {name: dtype for name, dtype in offer.variants.items() if offer.slots[name].converts(dtype)}
        # Casting f32 here halves what leaves the device. The daemon casts the rest, and knows what a cast spares.
        if cast and not keep:
            dtypes |= {
                name: cast
                for name, slot in offer.slots.items()
                if slot.dtype == "F32" and not _MAY_BE_SPARED.search(name)
            }
        added = offer.files() | ({} if tokenizer is None else saved_files(tokenizer.save_pretrained))
        query = {
            "step": None if step is None else _whole_number(step),
            "dtype": cast,
            "wait": bool(wait),
            "wait_for": wait_for,
            "timeout": _milliseconds(timeout),
            "expect": _select(expect),
            "keep_dtype": keep or None,
            "keep_files": True if added and files is None else None,
            "partial": bool(partial) or offer.keeps_rest,
            "ignore": ignore or None,
            "new_layout": bool(new_layout),
            "allow_non_finite": bool(allow_non_finite),
        }
        body = encode(offer.slots, dtypes, metadata, {**added, **(files or {})} if added else files)
        return parse_version(Published, self._daemon.call("POST", path, query, body=body, patience=None))

    def follow(
        self,
        model: str,
        weights: Weights,
        *,
        on_version: Callable[[Version], object] | None = None,
        partial: bool = False,
        subfolder: str | None = None,
    ) -> Follower:
        """Keeps `weights` at the live version, in place. If there is one already, they hold it on return.

        `on_version` runs on the follower's thread after each update, once the lock is free and before the daemon is
        told. `partial` takes the names that both sides have.
        """
        self._daemon.check_open()
        follower = Follower(self._daemon, model, Target(weights, partial=partial, subfolder=subfolder), on_version)
        self._followers.add(follower)
        follower._await_start()
        return follower

    def updates(
        self, model: str, *, framework: Framework | None = None, tree: bool = False
    ) -> Generator[tuple[Version, dict[str, Any]], None, None]:
        """Yields the live version with every tensor, then later ones with the tensors that changed, each whole.

        A version counts as held once the next is asked for. The tensors are the caller's to keep: torch's on the
        CPU if the process has imported torch, and else NumPy's. `tree` adds those of the model's other files.
        """
        self._daemon.check_open()
        feed = Feed(self._daemon, model, "weights", tree)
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
        subfolder: str | None = None,
    ) -> Loaded:
        """Copies the live version, or the retained one `at`, into `weights`, once.

        `keep_local` skips the tensors that the round policy excludes. `timeout` is the wait for a first version.
        """
        deadline = Deadline(timeout)
        check_writable(weights)
        tree = None if isinstance(weights, dict) and not weights else True

        def fetch() -> Update:
            # The download's own refusal says more: it names the models that the node has.
            with suppress(WaitTimeoutError):
                query = {"version": 1, "timeout": deadline.milliseconds}
                self._daemon.call("GET", model_path(model, "wait"), query, patience=None)
            return download(self._daemon, model, "weights", at=_select(at), tree=tree)

        update = self._daemon.repeating(fetch)
        exclude = self._get(model_path(model, "round"))["policy"]["exclude"] if keep_local else ()
        target = Target(weights, partial=partial, subfolder=subfolder, exclude=exclude)
        target.stage(update, lambda name: download_file(self._daemon, model, name, update.version.id))()
        forget_casts()
        target.warn_of_gaps(model)
        return Loaded(**vars(update.version), unwritten=target.unwritten, unused=target.unused)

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
        subfolder: str | None = None,
    ) -> Contribution:
        """Offers `weights`, trained from `base`, to the next merge. Floats are cast to the model's dtypes.

        `wait` returns once they are merged, and raises the writer's refusal. `partial` offers only what is given.
        """
        head = self._head(model)
        offer = offer_of(weights, head, subfolder)
        slots = offer.slots
        dtypes = {
            name: spec["dtype"]
            for name, spec in head.specs.items()
            if name in slots and slots[name].converts(spec["dtype"])
        }
        query = {
            "base": _select(base),
            "samples": float(samples),
            "wait": bool(wait),
            "timeout": _milliseconds(timeout),
            "partial": bool(partial) or offer.keeps_rest,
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

    def _head(self, model: str) -> Head:
        layout = self._get(model_path(model, "layout"))
        return Head({spec["name"]: spec for spec in layout["tensors"]}, layout["version"]["files"])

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
