"""The calls that a program makes of its daemon."""

import os
import sys
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .._control.arguments import Selector, metric_pairs, milliseconds, select
from .._control.daemon import Daemon, Deadline, data_folder, model_path
from .._errors import BadArgumentError, WaitTimeoutError
from .._follow.follower import Follower, OnVersion
from .._follow.receiver import Receiver, mismatch
from .._follow.subscriber import Subscriber
from .._follow.subscription import Subscription
from .._follow.target import FitOptions, Target
from .._libraries.settings import Agreement
from .._patches.baseline import Baselines
from .._publish.offer import Head, offer_of
from .._publish.publication import PublishOptions, check_placed, contribution
from .._publish.publisher import Publisher
from .._publish.upload import Owners, Upload, whole_changes
from .._records import Contribution, Loaded, Published, Version, parse_contribution
from .._tensors.weights import Framework, Pairs, Weights, as_given, forget_casts, is_sharded, tensor_maker
from .operator import OperatorCalls

if TYPE_CHECKING:
    from .._sharded.calls import ShardedCalls

_RANK_TIMEOUT = 600.0
_MAX_RANK_TIMEOUT = 7 * 86400


def connect(
    dir: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = 30,
    group: Any = None,
    rank_timeout: float = _RANK_TIMEOUT,
    baseline: Literal["host", "device"] = "host",
) -> "Mesh":
    """Finds the daemon by its data folder: by default `$WEIGHTSYNC_DIR`, or `~/.weightsync`.

    This and every later call waits up to `timeout` seconds for a daemon that is starting. Calls with sharded weights
    are made by every rank of `group`, by default the whole job, which wait up to `rank_timeout` seconds for each
    other. Only the first of them needs a daemon, so on the others this looks for none.

    A publish compares with a copy of what was last sent. `baseline` says where that is kept for tensors on a device.
    """
    if not isinstance(rank_timeout, int | float) or not 0 < rank_timeout <= _MAX_RANK_TIMEOUT:
        raise BadArgumentError(f"`rank_timeout` is a number of seconds, up to a week, not {rank_timeout}.")
    mesh = Mesh(Daemon(data_folder(dir), timeout), baseline, group, rank_timeout)
    if _is_first_rank(group):
        mesh.status()
    return mesh


def _copy(folder: Path, timeout: float | None, baseline: str, rank_timeout: float) -> "Mesh":
    return Mesh(Daemon(folder, timeout), baseline, None, rank_timeout)


def _is_first_rank(group: Any) -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank(group) == 0)
    # As torchrun sets them, for a program that has yet to join its group.
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


class Mesh(OperatorCalls):
    """Made by `connect` or `start`. Any thread may use it. Durations are in seconds."""

    def __init__(
        self, daemon: Daemon, baseline: str = "host", group: Any = None, rank_timeout: float = _RANK_TIMEOUT
    ) -> None:
        self._daemon, self._group, self._rank_timeout = daemon, group, rank_timeout
        self._baseline = baseline
        self._guard = threading.Lock()
        self._sharded_calls: ShardedCalls | None = None
        self._subscribers: weakref.WeakSet[Subscriber] = weakref.WeakSet()
        self._publisher = Publisher(daemon, Baselines(baseline))

    @property
    def dir(self) -> Path:
        """The daemon's data folder, for `connect` in another process or for `--dir`."""
        return self._daemon.folder

    def status(self) -> dict[str, Any]:
        """What `weightsync status --json` prints."""
        return dict(self._daemon.get("status"))

    def publish(
        self,
        model: str,
        weights: Weights | Pairs,
        *,
        step: int | None = None,
        dtype: object = None,
        wait: bool = False,
        wait_for: int | Sequence[str] | None = None,
        max_lag: int | None = None,
        timeout: float | None = None,
        resumes: Selector | None = None,
        expect: Selector | None = None,
        partial: bool = False,
        ignore: Sequence[str] = (),
        new_layout: bool = False,
        allow_non_finite: bool = False,
        metadata: Mapping[str, str] | None = None,
        files: Mapping[str, bytes] | None = None,
        tokenizer: Any = None,
        keep_dtype: Sequence[str] = (),
        quantize: Literal["fp8"] | None = None,
        unquantized: Sequence[str] = (),
        subfolder: str | None = None,
        adapter: str | None = None,
        base: str | None = None,
    ) -> Published:
        """Makes `weights` the next version. They must not change until this returns.

        A library's object brings its config, and `tokenizer` its files. `dtype` casts the floats, but for those that
        `keep_dtype` matches. `wait` waits for the followers that are online, and `max_lag` until they are within so
        many versions. `resumes` names the version that the run went back to, or 0 to start over. `expect` fails with
        `HeadMovedError` unless it is the head, and 0 expects none. `partial` keeps the tensors that are not given.
        `quantize` casts the linear layers to FP8 in blocks, but for those that `unquantized` matches.
        `base`, as in "other@3", starts a model from another's version. Pairs of name and tensor go one by one.
        """
        options = PublishOptions(**{name: value for name, value in locals().items() if hasattr(PublishOptions, name)})
        self._publisher.background.wait(model)
        given = as_given(weights)
        return (self._sharded if is_sharded(given) else self._publisher).publish(model, given, options)

    def async_publish(self, model: str, weights: Weights | Pairs, **options: Any) -> "Future[Published]":
        """Takes the arguments of `publish`, and returns once it has compared `weights` with the baseline.

        Versions keep their order. At most two are under way, so a third call waits for the first to end. A failure
        is on the future and in the log, and `close` raises it if nobody has looked.
        """
        given = as_given(weights)
        return (self._sharded if is_sharded(given) else self._publisher).async_publish(model, given, options)

    def follow(
        self,
        model: str,
        weights: Weights,
        *,
        on_version: OnVersion | None = None,
        partial: bool = False,
        subfolder: str | None = None,
        adapter: str | None = None,
        may_differ: Sequence[str] = (),
    ) -> Follower:
        """Keeps `weights` at the live version, in place. If there is one already, they hold it on return.

        `on_version` runs on the follower's thread after each update, once the lock is free and before the daemon is
        told. If it raises, the version is not acked, and it is tried again. `partial` takes the names both sides have.
        It stays with `adapter`, by default the active one. `may_differ` names settings, or "base", that are meant to.
        """
        fit = FitOptions(partial, subfolder, adapter, may_differ)
        if is_sharded(weights):
            follower = self._sharded.follow(model, weights, on_version, fit)
        else:
            self._daemon.check_open()
            follower = Follower(self._daemon, model, Target(weights, fit), on_version)
        self._subscribers.add(follower)
        follower._start()
        return follower

    def updates(
        self, model: str, *, framework: Framework | None = None, tree: bool = False, sparse: bool = False
    ) -> Generator[tuple[Version, dict[str, Any]], None, None]:
        """Yields the live version with every tensor, then later ones with the tensors that changed, each whole.

        A version counts as held once the next is asked for. The tensors are the caller's to keep: torch's on the
        CPU if the process has imported torch, and else NumPy's. `tree` adds those of the model's other files.
        With `sparse`, a tensor of which little changed comes as a `Patch`.
        """
        return self._subscription(model, framework, tree, sparse)._loop()

    def subscribe(
        self, model: str, *, framework: Framework | None = None, tree: bool = False, sparse: bool = False
    ) -> Subscription:
        """As `updates`, for a caller that cannot block: it polls, and then acks or fails each version."""
        subscription = self._subscription(model, framework, tree, sparse)
        subscription._start()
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
        adapter: str | None = None,
        may_differ: Sequence[str] = (),
    ) -> Loaded:
        """Copies the live version, or the retained one `at`, into `weights`, once.

        `keep_local` skips the tensors that the round policy excludes. `timeout` is the wait for a first version.
        """

        def load(receiver: Receiver) -> Version:
            deadline = Deadline(timeout)

            def stage() -> Version:
                # The download's own refusal says more: it names the models that the node has.
                with suppress(WaitTimeoutError):
                    query = {"version": 1, "timeout": deadline.milliseconds}
                    self._daemon.call("GET", model_path(model, "wait"), query, patience=None)
                exclude = self.round(model).policy.exclude if keep_local else ()
                return receiver.stage(None, at=select(at), keep=exclude)

            version = self._daemon.repeating(stage)
            if wrong := receiver.write():
                raise mismatch(version, wrong)
            return version

        fit = FitOptions(partial, subfolder, adapter, may_differ)
        if is_sharded(weights):
            given = {"at": at, "keep_local": keep_local, "timeout": timeout}
            version, target = self._sharded.load(model, weights, fit, given, load)
        else:
            target = Target(weights, fit)
            version = load(Receiver(self._daemon, model, target))
        forget_casts()
        target.warn_of_gaps(model)
        return Loaded(**vars(version), unwritten=target.unwritten, unused=target.unused)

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
        ignore: Sequence[str] = (),
        subfolder: str | None = None,
        adapter: str | None = None,
        may_differ: Sequence[str] = (),
    ) -> Contribution:
        """Offers `weights`, trained from `base`, to the next merge. Floats need not have the model's dtypes.

        `wait` returns once they are merged, and raises the writer's refusal. `partial` offers only what is given.
        """
        query: dict[str, Any] = {"base": select(base), "samples": float(samples), "wait": bool(wait)}

        def plan(head: Head, sharded: bool = True) -> tuple[Upload, Owners]:
            offer, path = offer_of(weights, head, subfolder, adapter), model_path(model, "contributions")
            Agreement(may_differ).check(model, offer.checks(), head.files, bool(partial) or offer.keeps_rest)
            asked = query | {"metrics": metric_pairs(metrics), "timeout": milliseconds(timeout)}
            asked["partial"] = bool(partial) or offer.keeps_rest
            upload, owners = contribution(path, asked, offer, head, sharded)
            check_placed(upload.layout, head if partial else None, ignore)
            return upload, owners

        if is_sharded(weights):
            # Each rank has a loss of its own, and the first rank's is sent.
            agreed = query | {"timeout": timeout, "partial": partial, "subfolder": subfolder, "adapter": adapter}
            return self._sharded.contribute(model, agreed, plan)
        upload, owners = plan(self._publisher.head(model, with_files=True), sharded=False)
        return parse_contribution(upload.post(self._daemon, None, whole_changes(owners), list))

    def close(self) -> None:
        """Waits for `async_publish`. Then closes its followers, ends its `updates` loops, and cancels other calls.

        It frees the baselines, and raises the first failure of an `async_publish` that nobody has looked at.
        """
        try:
            self._publisher.background.wait()
        finally:
            self._daemon.close()
            self._publisher.baselines.free()
            for subscriber in list(self._subscribers):
                subscriber.close()
            self._sharded_calls = None
        self._publisher.background.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new client of the daemon in the same folder. It owns nothing of this one's."""
        self._daemon.check_open()
        if self._group is not None:
            raise BadArgumentError("A mesh with a process `group` cannot be pickled. Call connect() on each rank.")
        return _copy, (self.dir, self._daemon.timeout, self._baseline, self._rank_timeout)

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _sharded(self) -> "ShardedCalls":
        from .._sharded.calls import ShardedCalls

        with self._guard:
            if not self._sharded_calls:
                self._sharded_calls = ShardedCalls(self._daemon, self._group, self._rank_timeout, self._publisher)
            return self._sharded_calls

    def _subscription(self, model: str, framework: Framework | None, tree: bool, sparse: bool) -> Subscription:
        self._daemon.check_open()
        subscription = Subscription(self._daemon, model, tensor_maker(framework), tree, sparse)
        self._subscribers.add(subscription)
        return subscription
