"""The calls that a program makes of its daemon."""

import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._arguments import Selector, select
from ._background import Background
from ._bodies import Update, download, download_file
from ._channels import ChannelCalls
from ._daemon import Body, Daemon, Deadline, model_path
from ._errors import BadArgumentError, NoDaemonError, NotFoundError, StoppedError, WaitTimeoutError
from ._feed import Feed
from ._follower import Follower
from ._offer import Head
from ._pairs import Pairs, pairs_publication, split_pairs
from ._publication import PublishOptions, contribution, publication
from ._records import Contribution, Loaded, Published, Version, parse_contribution, parse_version
from ._ring import Rings
from ._rounds import Rounds
from ._slot import Change
from ._subscription import Subscription, pending_versions
from ._target import Target
from ._upload import Upload
from ._weights import Framework, Weights, check_writable, forget_casts, is_sharded, tensor_maker

if TYPE_CHECKING:
    from ._sharded.calls import ShardedCalls

_RANK_TIMEOUT = 600.0
_MAX_RANK_TIMEOUT = 7 * 86400


def connect(
    dir: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = 30,
    group: Any = None,
    rank_timeout: float = _RANK_TIMEOUT,
) -> "Mesh":
    """Finds the daemon by its data folder: by default `$WEIGHTSYNC_DIR`, or `~/.weightsync`.

    This and every later call waits up to `timeout` seconds for a daemon that is starting. Calls with sharded weights
    are made by every rank of `group`, by default the whole job, which wait up to `rank_timeout` seconds for each
    other. Only the first of them needs a daemon, so on the others this looks for none.
    """
    if not isinstance(rank_timeout, int | float) or not 0 < rank_timeout <= _MAX_RANK_TIMEOUT:
        raise BadArgumentError(f"`rank_timeout` is a number of seconds, up to a week, not {rank_timeout}.")
    mesh = unchecked_mesh(dir, timeout, group, rank_timeout)
    if _is_first_rank(group):
        mesh.status()
    return mesh


def unchecked_mesh(
    dir: str | os.PathLike[str] | None = None,
    timeout: float | None = 30,
    group: Any = None,
    rank_timeout: float = _RANK_TIMEOUT,
) -> "Mesh":
    return Mesh(Daemon(data_folder(dir), timeout), group, rank_timeout)


def data_folder(given: str | os.PathLike[str] | None, fallback: str | None = None) -> Path:
    return Path(given or os.environ.get("WEIGHTSYNC_DIR") or fallback or "~/.weightsync").expanduser().absolute()


def _is_first_rank(group: Any) -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank(group) == 0)
    # As torchrun sets them, for a program that has yet to join its group.
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


class Mesh(ChannelCalls, Rounds):
    """Made by `connect` or `start`. Any thread may use it. Durations are in seconds."""

    def __init__(self, daemon: Daemon, group: Any = None, rank_timeout: float = _RANK_TIMEOUT) -> None:
        self._daemon = daemon
        self._group = group
        self._rank_timeout = rank_timeout
        self._guard = threading.Lock()
        self._sharded_calls: ShardedCalls | None = None
        self._followers: weakref.WeakSet[Follower | Subscription] = weakref.WeakSet()
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._rings = Rings(daemon)
        self._background = Background()
        self._heads: dict[str, Head] = {}
        """The last that `async_publish` saw of each model."""

    @property
    def dir(self) -> Path:
        """The daemon's data folder, for `connect` in another process or for `--dir`."""
        return self._daemon.folder

    def invite(self, role: str = "reader", *, expires: float | None = 86400) -> str:
        """A ticket by which others can join, which is a secret. Only the mesh's owner can. None never expires."""
        text = json.dumps({"role": role, "expires": "never" if expires is None else expires * 1000}).encode()
        return str(self._daemon.call("POST", "tickets", body=Body(len(text), [text]))["ticket"])

    def status(self) -> dict[str, Any]:
        """What `weightsync status --json` prints."""
        return dict(self._get("status"))

    def publish(
        self,
        model: str,
        weights: Weights | Pairs,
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
        base: str | None = None,
    ) -> Published:
        """Makes `weights` the next version. They must not change until this returns.

        A library's object brings its config, and `tokenizer` its files. `dtype` casts the floats, but for those that
        `keep_dtype` matches. `wait` waits for the followers that are online. `expect` fails with
        `HeadMovedError` unless it is the head, and 0 expects none. `partial` keeps the tensors that are not given.
        `base`, as in "other@3", starts a model from another's version. Pairs of name and tensor go one by one.
        """
        options = PublishOptions(
            step=step,
            dtype=dtype,
            wait=wait,
            wait_for=wait_for,
            timeout=timeout,
            expect=expect,
            partial=partial,
            ignore=ignore,
            new_layout=new_layout,
            allow_non_finite=allow_non_finite,
            metadata=metadata,
            files=files,
            tokenizer=tokenizer,
            keep_dtype=keep_dtype,
            subfolder=subfolder,
            base=base,
        )
        self._background.wait(model)
        whole, pairs = split_pairs(weights)
        if pairs:
            return self._send(pairs_publication(model, pairs, options))
        if is_sharded(whole):
            return self._sharded.publish(model, whole, options, lambda: self._find_head(model))
        return self._send(publication(model, whole, options, lambda: self._find_head(model)))

    def async_publish(self, model: str, weights: Weights, **options: Any) -> "Future[Published]":
        """Takes the arguments of `publish`, and returns once it has its own copy of `weights`.

        Versions keep their order. It keeps at most two copies, so a third call waits for the first to end. A failure
        is on the future and in the log, and `close` raises it if nobody has looked.
        """
        if options.get("new_layout"):
            self._heads.pop(model, None)
        if is_sharded(weights):
            return self._sharded.async_publish(
                model, weights, options, lambda: self._recall_head(model), lambda: self._find_head(model)
            )
        self._daemon.check_open()
        upload = publication(model, weights, PublishOptions(**options), lambda: self._recall_head(model))
        return self._background.add(model, upload, self._send)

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
        told. If it raises, the version is not acked, and it is tried again. `partial` takes the names both sides have.
        """
        if is_sharded(weights):
            follower = self._sharded.follow(model, weights, on_version, partial, subfolder)
        else:
            self._daemon.check_open()
            follower = Follower(self._daemon, model, Target(weights, partial=partial, subfolder=subfolder), on_version)
        self._followers.add(follower)
        follower._await_start()
        return follower

    def updates(
        self, model: str, *, framework: Framework | None = None, tree: bool = False, sparse: bool = False
    ) -> Generator[tuple[Version, dict[str, Any]], None, None]:
        """Yields the live version with every tensor, then later ones with the tensors that changed, each whole.

        A version counts as held once the next is asked for. The tensors are the caller's to keep: torch's on the
        CPU if the process has imported torch, and else NumPy's. `tree` adds those of the model's other files.
        With `sparse`, a tensor of which little changed comes as a `Patch`.
        """
        return self._updates(self._feed(model, tree, sparse), tensor_maker(framework))

    def subscribe(
        self, model: str, *, framework: Framework | None = None, tree: bool = False, sparse: bool = False
    ) -> Subscription:
        """As `updates`, for a caller that cannot block: it polls, and then acks or fails each version."""
        make = tensor_maker(framework)
        subscription = Subscription(self._feed(model, tree, sparse), make, Deadline(self._daemon.timeout))
        self._followers.add(subscription)
        subscription._await_start()
        return subscription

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

        def await_version(deadline: Deadline) -> None:
            # The download's own refusal says more: it names the models that the node has.
            with suppress(WaitTimeoutError):
                query = {"version": 1, "timeout": deadline.milliseconds}
                self._daemon.call("GET", model_path(model, "wait"), query, patience=None)

        def find_excluded() -> Sequence[str]:
            return list(self._get(model_path(model, "round"))["policy"]["exclude"]) if keep_local else ()

        if is_sharded(weights):
            given = {"at": at, "keep_local": keep_local, "partial": partial, "timeout": timeout, "subfolder": subfolder}
            return self._sharded.load(model, weights, given, lambda: await_version(Deadline(timeout)), find_excluded)
        deadline = Deadline(timeout)
        check_writable(weights)
        tree = None if isinstance(weights, dict) and not weights else True

        def fetch() -> Update:
            await_version(deadline)
            return download(self._daemon, model, "weights", at=select(at), tree=tree)

        update = self._daemon.repeating(fetch)
        target = Target(weights, partial=partial, subfolder=subfolder, exclude=find_excluded())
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
        metrics: Mapping[str, float] | None = None,
        wait: bool = False,
        timeout: float | None = None,
        partial: bool = False,
        subfolder: str | None = None,
    ) -> Contribution:
        """Offers `weights`, trained from `base`, to the next merge. Floats need not have the model's dtypes.

        `wait` returns once they are merged, and raises the writer's refusal. `partial` offers only what is given.
        """
        given: dict[str, Any] = {"base": base, "samples": samples, "wait": wait, "timeout": timeout}
        given |= {"partial": partial, "subfolder": subfolder, "metrics": metrics}
        if is_sharded(weights):
            # Each rank has a loss of its own, and the first rank's is sent.
            agreed = {name: value for name, value in given.items() if name != "metrics"}
            return self._sharded.contribute(
                model, agreed, lambda head: contribution(model, weights, head, True, **given), lambda: self._head(model)
            )
        return parse_contribution(self._post(contribution(model, weights, self._head(model), False, **given)))

    def close(self) -> None:
        """Waits for `async_publish`. Then closes its followers, ends its `updates` loops, and cancels other calls.

        The daemon goes on. It raises the first failure of an `async_publish` that nobody has looked at.
        """
        try:
            self._background.wait()
        finally:
            self._daemon.close()
            self._rings.close()
            for feed in list(self._feeds):
                feed.daemon.close()
            for follower in list(self._followers):
                follower.close()
            if self._sharded_calls:
                self._sharded_calls.close()
        self._background.close()

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _sharded(self) -> "ShardedCalls":
        from ._sharded.calls import ShardedCalls

        with self._guard:
            if not self._sharded_calls:
                self._sharded_calls = ShardedCalls(
                    self._daemon, self._group, self._rank_timeout, self._background, self._post
                )
            return self._sharded_calls

    def _post(self, upload: Upload) -> Any:
        return upload.send(self._daemon, self._rings)

    def _send(self, upload: Upload) -> Published:
        return parse_version(Published, self._post(upload))

    def _head(self, model: str) -> Head:
        return Head.of(self._get(model_path(model, "layout")))

    def _find_head(self, model: str) -> Head | None:
        with suppress(NotFoundError):
            return self._head(model)
        return None

    def _recall_head(self, model: str) -> Head | None:
        """Once it has seen a head, it never waits for a daemon that is away: the copy does."""
        if model in self._heads:
            with suppress(NoDaemonError, StoppedError, NotFoundError):
                self._heads[model] = Head.of(
                    self._daemon.call("GET", model_path(model, "layout"), connect_by=Deadline(0))
                )
            return self._heads[model]
        # One that is queued may be about to make the layout.
        self._background.wait(model)
        if head := self._find_head(model):
            self._heads[model] = head
        return head

    def _get(self, path: str) -> Any:
        return self._daemon.repeating(lambda: self._daemon.call("GET", path))

    def _feed(self, model: str, tree: bool, sparse: bool) -> Feed:
        self._daemon.check_open()
        feed = Feed(self._daemon, model, "changes" if sparse else "weights", tree)
        self._feeds.add(feed)
        return feed

    def _updates(
        self, feed: Feed, make: Callable[[Change], Any]
    ) -> Generator[tuple[Version, dict[str, Any]], None, None]:
        with closing(pending_versions(feed, make, Deadline(self._daemon.timeout))) as versions:
            for pending in versions:
                if pending:
                    version = pending.version
                    yield version, pending.changed
                    del pending
                    feed.hold(version)
