"""What `Mesh` does with weights that are sharded."""

import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from .._arguments import Selector, select
from .._background import Background
from .._daemon import Daemon, model_path
from .._errors import BadArgumentError, HeadMovedError, WeightSyncError
from .._follower import Follower
from .._offer import Head
from .._publication import PublishOptions, publication
from .._records import Contribution, Loaded, Published, Version, VersionRef, parse_contribution, parse_version
from .._region import Region
from .._target import Target
from .._upload import Upload
from .._weights import Weights, forget_casts, uses_fsdp
from .follower import ShardedFollower
from .gather import Tensor, agree, send
from .link import Link
from .ranks import Crew, Ranks, Task, run
from .receiver import Receiver
from .scatter import downloading
from .sender import Sender
from .shards import Baseline, as_args

T = TypeVar("T")


def _comparable(value: Any) -> object:
    """Equal on two ranks if they mean the same, whatever types they say it in."""
    if isinstance(value, VersionRef):
        return value.id
    if isinstance(value, bytes):
        return hashlib.sha256(value).digest()
    if isinstance(value, Mapping):
        return {repr(key): _comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    if value is None or isinstance(value, str | float):
        return value
    with suppress(TypeError):
        return operator.index(value)
    return repr(value)


class _Finish(Task):
    """A call's second task: workers are told apart by their classes."""


class ShardedCalls:
    def __init__(
        self, daemon: Daemon, group: Any, patience: float, background: Background, post: Callable[[Upload], Any]
    ) -> None:
        """Only the leader uses `daemon`, `post`, and the functions that the calls are given to ask the daemon."""
        self._daemon = daemon
        self._group = group
        self._patience = patience
        self._background = background
        self._post = post
        self._baselines: dict[str, Baseline] = {}
        self._background_link: Link | None = None

    def publish(
        self, model: str, weights: Weights, options: PublishOptions, find_head: Callable[[], Head | None]
    ) -> Published:
        sender = Sender(model, self._baselines, lambda head: publication(model, weights, options, lambda: head, True))

        def lead(crew: Crew) -> Published:
            head = None if options.new_layout else find_head()
            return self._publish(crew, sender, model, agree(crew, sender, head), head)

        return self._call("publish", model, lambda: vars(options), [sender], lead)

    def async_publish(
        self,
        model: str,
        weights: Weights,
        given: Mapping[str, Any],
        recall_head: Callable[[], Head | None],
        find_head: Callable[[], Head | None],
    ) -> "Future[Published]":
        def plan(head: Head | None) -> Upload:
            return publication(model, weights, PublishOptions(**given), lambda: head, True)

        sender = Sender(model, self._baselines, plan)
        probe = Task(lambda: self._background_link is None or self._background_link.is_severed)
        tensors: dict[str, Tensor] = {}

        def prepare(crew: Crew) -> bool:
            tensors.update(agree(crew, sender, None if given.get("new_layout") else recall_head()))
            return any(crew.ask(probe.do))

        if self._call("async_publish", model, lambda: vars(PublishOptions(**given)), [sender, probe], prepare):
            self._background_link = self._ranks.new_link(self._patience)
        link = self._background_link
        assert link

        def lead(crew: Crew) -> Published:
            return self._publish(crew, sender, model, tensors, None if given.get("new_layout") else find_head())

        def send_copy(copy: Upload) -> Published:
            sender.use_copy(next(iter(copy.chunks)))
            try:
                return run(link, self._patience, [sender], lead)
            finally:
                sender.use_copy(None)

        together = partial(self._ranks.together, self._patience, "async_publish")
        return self._background.add(model, sender.share(), send_copy, together)

    def contribute(
        self,
        model: str,
        arguments: Mapping[str, Any],
        plan: Callable[[Head], Upload],
        find_head: Callable[[], Head],
    ) -> Contribution:
        def plan_for(head: Head | None) -> Upload:
            assert head
            return plan(head)

        def is_gone(error: Exception) -> bool:
            return isinstance(error, WeightSyncError) and error.code in ("gone", "not_found", "layout_mismatch")

        def lead(crew: Crew) -> Contribution:
            head = find_head()
            tensors = agree(crew, sender, head)
            held = self._version_held(model)
            since = (held, head) if held and _names(arguments["base"], held) else None
            return parse_contribution(send(crew, sender, tensors, since, self._post, is_gone))

        self._background.wait(model)
        sender = Sender(model, self._baselines, plan_for)
        return self._call("contribute", model, lambda: arguments, [sender], lead)

    def load(
        self,
        model: str,
        weights: Weights,
        arguments: Mapping[str, Any],
        await_version: Callable[[], None],
        find_excluded: Callable[[], Sequence[str]],
    ) -> Loaded:
        receiver = Receiver()

        def aim(exclude: Sequence[str]) -> None:
            receiver.target = Target(
                weights, partial=arguments["partial"], subfolder=arguments["subfolder"], exclude=exclude
            )
            self._baselines.pop(model, None)

        def finish(mine: list[tuple[str, Region]]) -> None:
            receiver.write()
            forget_casts()
            self._baselines[model] = receiver.baseline(mine)
            receiver.target.warn_of_gaps(model)

        aiming, finishing = Task(aim), _Finish(finish)

        def lead(crew: Crew) -> Version:
            await_version()
            crew.ask(aiming.do, find_excluded())
            with downloading(self._daemon, model, "weights", at=select(arguments["at"]), tree=True) as download:
                holders = download.scatter(crew, receiver)
            senders: dict[int, list[tuple[str, Region]]] = {rank: [] for rank in range(len(crew.members))}
            for name, regions in holders.items():
                for region, ranks in regions.items():
                    senders[ranks[0]].append((name, region))
            crew.ask_some(finishing.do, as_args(senders))
            return download.header.version

        self._background.wait(model)
        workers = [receiver, aiming, finishing]
        version = self._call(
            "load", model, lambda: arguments, workers, lambda crew: self._daemon.repeating(lambda: lead(crew))
        )
        return Loaded(**vars(version), unwritten=receiver.target.unwritten, unused=receiver.target.unused)

    def follow(
        self,
        model: str,
        weights: Weights,
        on_version: Callable[[Version], object] | None,
        partial: bool,
        subfolder: str | None,
    ) -> Follower:
        targets: list[Target] = []

        def aim() -> bool:
            targets.append(Target(weights, partial=partial, subfolder=subfolder))
            return uses_fsdp(weights)

        task = Task(aim)
        arguments = {"partial": partial, "subfolder": subfolder}
        swaps = self._call("follow", model, lambda: arguments, [task], lambda crew: any(crew.ask(task.do)))
        link = self._ranks.new_link(self._patience)
        return ShardedFollower(self._daemon, model, targets[0], on_version, link, self._patience, swaps)

    def close(self) -> None:
        self._baselines.clear()
        self._background_link = None

    @property
    def _ranks(self) -> Ranks:
        group = dist.group.WORLD if self._group is None else self._group
        if dist.get_rank(group) < 0:
            raise BadArgumentError(
                "This rank is not in the group that connect() was given. Call only on those that are."
            )
        return Ranks.of(group)

    def _call(
        self,
        call: str,
        model: str,
        arguments: Callable[[], Mapping[str, Any]],
        workers: Sequence[object],
        lead: Callable[[Crew], T],
    ) -> T:
        def describe() -> dict[str, object]:
            self._daemon.check_open()
            model_path(model, "")
            given = {key: _comparable(value) for key, value in arguments().items() if key != "tokenizer"}
            return {"call": call, "model": model, **given}

        return self._ranks.call(self._patience, describe, workers, lead)

    def _version_held(self, model: str) -> VersionRef | None:
        baseline = self._baselines.get(model)
        return baseline.version if baseline else None

    def _publish(
        self, crew: Crew, sender: Sender, model: str, tensors: dict[str, Tensor], head: Head | None
    ) -> Published:
        query, held = sender.upload.query, self._version_held(model)
        since = (held, head) if held and head and head.version == held and query["base"] is None else None

        def is_outdated(error: Exception) -> bool:
            """With an id, the error is about a version that was made."""
            return isinstance(error, HeadMovedError) and "id" not in error.details and query["expect"] is None

        def keep(version: VersionRef) -> None:
            # The version stands, even if a rank has died since.
            with suppress(WeightSyncError):
                crew.ask(sender.keep, VersionRef(version.seq, version.id))

        try:
            published = parse_version(Published, send(crew, sender, tensors, since, self._post, is_outdated))
        except WeightSyncError as error:
            if error.code == "timeout" and "id" in error.details:
                keep(parse_version(VersionRef, error.details))
            raise
        keep(published)
        return published


def _names(selector: Selector, version: VersionRef) -> bool:
    """A pin is not looked up. A wrong guess would only cost bytes, since the changes name their own version."""
    given = select(selector)
    return given == version.seq or (isinstance(given, str) and version.id.startswith(given))
