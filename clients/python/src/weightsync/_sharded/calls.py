"""What `Mesh` does with weights that are sharded."""

import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, TypeVar

from .._control.daemon import Daemon, model_path
from .._errors import LayoutMismatchError, WeightSyncError
from .._follow.follower import Follower, OnVersion
from .._follow.receiver import Receiver
from .._follow.target import FitOptions, Target
from .._publish.background import Prepared
from .._publish.offer import Head, Offer
from .._publish.publication import PublishOptions, contribution, publication
from .._publish.publisher import Publisher
from .._records import Contribution, Published, Version, VersionRef, parse_contribution, parse_version
from .._tensors.weights import Weights
from .follower import ShardedFollower
from .gather import Gathering, Plan, Sender
from .link import Link
from .ranks import Crew, Describe, Ranks, Task, run
from .scatter import Scatterer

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


class ShardedCalls:
    def __init__(self, daemon: Daemon, group: Any, patience: float, publisher: Publisher) -> None:
        """Only the leader uses `daemon`, and the functions that the calls are given to ask the daemon."""
        self._daemon, self._group, self._patience, self._publisher = daemon, group, patience, publisher
        self._background_link: Link | None = None

    def publish(self, model: str, weights: Weights, options: PublishOptions) -> Published:
        def lead(crew: Crew) -> Published:
            return self._send(crew, sender, Gathering(crew, sender, self._publisher.find_head(model, options)))

        with closing(self._sender(model, lambda head: publication(model, weights, options, head, True))) as sender:
            return self._call("publish", model, lambda: vars(options), [sender], lead)

    def async_publish(self, model: str, weights: Weights, given: Mapping[str, Any]) -> "Future[Published]":
        sender = self._sender(model, lambda head: publication(model, weights, PublishOptions(**given), head, True))
        probe = Task(lambda: self._background_link is None or self._background_link.is_severed)
        gatherings: list[Gathering] = []

        def compare(crew: Crew) -> bool:
            gatherings.append(Gathering(crew, sender, self._publisher.recall_head(model, PublishOptions(**given))))
            return any(crew.ask(probe.do))

        def lead(crew: Crew) -> Published:
            return self._send(crew, sender, gatherings[0])

        def prepare() -> Prepared:
            try:
                if self._call("async_publish", model, lambda: vars(PublishOptions(**given)), [sender, probe], compare):
                    self._background_link = Ranks.of(self._group).new_link(self._patience)
            except BaseException:
                sender.close()
                raise
            link = self._background_link
            assert link
            return lambda: run(link, self._patience, [sender], lead), sender.close

        # One rank could not cancel for the others.
        return self._publisher.background.add(model, given.get("step"), prepare, can_cancel=False)

    def contribute(self, model: str, arguments: Mapping[str, Any], plan: Plan) -> Contribution:
        def lead(crew: Crew) -> Contribution:
            gathering = Gathering(crew, sender, self._publisher.head(model, with_files=True))
            # No version has what the baseline now holds, so it is not stamped.
            return parse_contribution(gathering.send(crew, self._daemon, lambda _: None))

        self._publisher.background.wait(model)
        with closing(self._sender(model, plan)) as sender:
            return self._call("contribute", model, lambda: arguments, [sender], lead)

    def load(
        self,
        model: str,
        weights: Weights,
        fit: FitOptions,
        arguments: Mapping[str, Any],
        load: Callable[[Receiver], Version],
    ) -> tuple[Version, Target]:
        """What the ranks have loaded becomes their baseline, in the form in which they would contribute it."""
        target = self._target("load", model, weights, fit, arguments)

        sender = self._sender(
            model, lambda head: contribution("", {}, Offer(target.written_slots()), head, sharded=True)
        )

        def lead(crew: Crew) -> Version:
            receiver = Scatterer(self._daemon, model, target, crew)
            version = load(receiver)
            assert receiver.offered
            # Ranks that hold different parts of the model keep no baseline.
            with suppress(LayoutMismatchError):
                Gathering(crew, sender, Head(receiver.offered.layout, version.files))
                crew.ask(sender.stamp, version.id, receiver.lossy)
            return version

        self._publisher.background.wait(model)
        with closing(sender):
            return self._call("load", model, dict, [target, sender], lead), target

    def follow(self, model: str, weights: Weights, on_version: OnVersion | None, fit: FitOptions) -> Follower:
        target = self._target("follow", model, weights, fit, {})
        task = Task(lambda: target.is_fsdp)
        swaps = self._call("follow", model, dict, [task], lambda crew: any(crew.ask(task.do)))
        return ShardedFollower(Ranks.of(self._group), self._patience, swaps, self._daemon, model, target, on_version)

    def on_first_rank(self, model: str, ask: Callable[[], T]) -> T:
        """For a question to the daemon, which the others lack. All get the answer."""
        return self._call("ask", model, dict, [], lambda _: ask())

    def _call(self, call: str, model: str, given: Describe, workers: Sequence[object], lead: Callable[[Crew], T]) -> T:
        def describe() -> dict[str, object]:
            self._daemon.check_open()
            model_path(model, "")
            values = {key: _comparable(value) for key, value in given().items() if key != "tokenizer"}
            return {"call": call, "model": model, **values}

        return Ranks.of(self._group).call(self._patience, describe, workers, lead)

    def _target(self, call: str, model: str, weights: Weights, fit: FitOptions, given: Mapping[str, Any]) -> Target:
        """If it cannot be made on one rank, the call fails on all."""
        made: list[Target] = []
        task = Task(lambda: made.append(Target(weights, fit)))
        self._call(call, model, lambda: {**given, **vars(fit)}, [task], lambda crew: crew.ask(task.do))
        return made[0]

    def _sender(self, model: str, plan: Plan) -> Sender:
        return Sender(self._publisher.baselines, model, plan)

    def _send(self, crew: Crew, sender: Sender, gathering: Gathering) -> Published:
        upload = sender.upload
        # The daemon may narrow these. A contribution's patches would take them for the version's values, widened.
        uncast = [name for name, spec in upload.layout.items() if spec.dtype == "F32" and name not in upload.patchable]

        def stamp(version: str) -> None:
            # The version stands, even if a rank has died since.
            with suppress(WeightSyncError):
                crew.ask(sender.stamp, version, uncast if upload.query["dtype"] else ())

        return parse_version(Published, gathering.send(crew, self._daemon, stamp))
