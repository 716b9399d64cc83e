"""One call on every rank. The first rank leads: it talks to the daemon, and asks the others to do their parts.

The others only answer, until they are told the outcome. So whatever fails, and wherever, all hear the same.
"""

import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar, cast

import torch.distributed as dist

from .._errors import BadArgumentError, RankLostError, WeightSyncError, listed, log, named
from .link import Link, Place, rank_lost

P = ParamSpec("P")
T = TypeVar("T")

LEADER = 0
Describe = Callable[[], Mapping[str, Any]]


_Question = tuple[str, str, tuple[Any, ...]]
"""A worker's class, one of its methods, and the arguments."""


class _Failure(NamedTuple):
    """What was raised. Its cause stays on the rank where it arose."""

    error: WeightSyncError


class _Outcome(NamedTuple):
    value: Any
    severs: bool


def _answer(workers: Sequence[object], question: _Question | None) -> Any:
    if question is None:
        return None
    try:
        worker = next(each for each in workers if type(each).__name__ == question[0])
        return getattr(worker, question[1])(*question[2])
    except Exception as error:
        return _Failure(named(error))


class Crew:
    """The ranks, as the leader sees them. A method stands for the same one of each rank's own worker."""

    def __init__(self, link: Link, patience: float, workers: Sequence[object]) -> None:
        self.members = link.place.members
        self._link = link
        self._patience = patience
        self._workers = workers
        self._guard = threading.Lock()
        self._asked = dict.fromkeys(range(LEADER + 1, len(self.members)), time.monotonic())
        self._lost: RankLostError | None = None

    def ask(self, method: Callable[P, T], *args: P.args, **_: P.kwargs) -> list[T]:
        return list(self._ask(method, dict.fromkeys(range(len(self.members)), args)).values())

    def ask_each(self, method: Callable[..., T], given: Mapping[int, object]) -> dict[int, T]:
        """Some of the ranks, each with an argument of its own."""
        return self._ask(method, {rank: (each,) for rank, each in given.items()})

    def _ask(self, method: Callable[..., T], args: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        """They work side by side. It raises the first rank's failure once all have answered."""
        worker = type(method.__self__).__name__  # type: ignore[attr-defined]
        answers = self._exchange({rank: (worker, method.__name__, each) for rank, each in args.items()})
        failures = {rank: answer.error for rank, answer in answers.items() if isinstance(answer, _Failure)}
        for rank, error in failures.items():
            if sum(str(other) == str(error) for other in failures.values()) < len(self.members):
                error.args = (f"On rank {self.members[rank]}: {error}",)
            raise error
        return answers

    def keep_alive(self) -> None:
        self._exchange({})

    def _finish(self, value: object) -> None:
        with self._guard:
            outcome = _Outcome(value, severs=self._lost is not None)
            for rank in self._asked:
                with suppress(RankLostError):
                    self._link.send(rank, outcome, self._patience)
            if outcome.severs:
                self._link.sever()

    def _exchange(self, questions: Mapping[int, _Question]) -> dict[int, Any]:
        """Those who have not been asked for a while hear that the leader is still there."""
        with self._guard:
            now = time.monotonic()
            ranks = [rank for rank, at in self._asked.items() if rank in questions or now - at > self._patience / 8]
            for rank in ranks:
                self._asked[rank] = now
                self._with(rank, self._link.send, questions.get(rank))
            answers = {LEADER: _answer(self._workers, questions.get(LEADER))}
            answers |= {rank: self._with(rank, self._link.receive) for rank in ranks}
            if self._lost:
                raise rank_lost() from self._lost.__cause__
            return {rank: answers[rank] for rank in sorted(questions)}

    def _with(self, rank: int, move: Callable[..., Any], *message: object) -> Any:
        try:
            return move(rank, *message, self._patience) if rank in self._asked else None
        except RankLostError as error:
            if not self._lost:
                log.error("Lost rank %d: %s", self.members[rank], error.__cause__)
                self._lost = error
            del self._asked[rank]
            return None


Beat = tuple[float, Callable[[Crew], None]]
"""What the leader does every so many seconds, on a thread of its own, while it is busy with the daemon."""


def run(
    link: Link, patience: float, workers: Sequence[object], lead: Callable[[Crew], T], beat: Beat | None = None
) -> T:
    """Returns on every rank what `lead` returns on the first, or raises what it raises."""
    try:
        if link.place.rank == LEADER:
            value = _lead(Crew(link, patience, workers), lead, *beat or (patience / 4, Crew.keep_alive))
        else:
            while not isinstance(message := link.receive(LEADER, patience), _Outcome):
                link.send(LEADER, _answer(workers, message), patience)
            value = message.value
            if message.severs:
                link.sever()
    except BaseException:
        link.sever()
        raise
    if isinstance(value, _Failure):
        raise value.error
    return cast(T, value)


def _lead(crew: Crew, lead: Callable[[Crew], Any], every: float, beat: Callable[[Crew], None]) -> Any:
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(every):
            with suppress(RankLostError):
                beat(crew)

    thread = threading.Thread(target=keep_beating, name="weightsync-ranks", daemon=True)
    # Python 3.12 starts no thread once the program is ending.
    with suppress(RuntimeError):
        thread.start()
    try:
        value = lead(crew)
    except Exception as error:
        value = _Failure(named(error))
    finally:
        done.set()
        if thread.ident:
            thread.join()
    crew._finish(value)
    return value


class Task:
    """A worker that has one thing to do."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def do(self) -> Any:
        return self._work()


class _Caller(Task):
    """Says which call this rank has made."""


class Ranks:
    """The calls of one process group. They share a link, and so take turns."""

    _known: ClassVar["weakref.WeakKeyDictionary[Any, Ranks]"] = weakref.WeakKeyDictionary()
    _finding = threading.Lock()

    def __init__(self, place: Place) -> None:
        self.place = place
        self._turn = threading.RLock()
        self._link: Link | None = None
        self._generation = ""

    @classmethod
    def of(cls, group: Any) -> "Ranks":
        """None stands for the whole job."""
        group = dist.group.WORLD if group is None else group
        if (rank := dist.get_rank(group)) < 0:
            raise BadArgumentError("This rank is not in the group that connect() was given. Call only on those in it.")
        with cls._finding:
            if group not in cls._known:
                store = dist.distributed_c10d._get_process_group_store(group)
                cls._known[group] = Ranks(Place(store, rank, dist.get_process_group_ranks(group)))
            return cls._known[group]

    def call(self, patience: float, describe: Describe, workers: Sequence[object], lead: Callable[[Crew], T]) -> T:
        """As `run`, once `describe` has given the same on every rank."""
        caller = _Caller(describe)

        def lead_if_agreed(crew: Crew) -> T:
            first, *others = crew.ask(caller.do)
            for rank, other in zip(crew.members[1:], others, strict=True):
                if keys := [key for key in {**first, **other} if first.get(key) != other.get(key)]:
                    what = "the call" if "call" in keys else listed(f"`{key}`" for key in keys)
                    raise BadArgumentError(
                        f"Ranks {crew.members[LEADER]} and {rank} disagree on {what}. "
                        "Make the same calls, in the same order and with the same arguments, on every rank."
                    )
            return lead(crew)

        with self._turn:
            return run(self._connected(patience), patience, [caller, *workers], lead_if_agreed)

    def new_link(self, patience: float) -> Link:
        """For work that goes on beside later calls."""
        key = self.call(patience, lambda: {"call": "link"}, [], lambda _: uuid.uuid4().hex)
        return Link(self.place, key, patience)

    def _connected(self, patience: float) -> Link:
        if not self._link or self._link.is_severed:
            # Whoever first gives up on a link names the next, so ranks meet again however often each has failed.
            following = str(int(self._generation or 0) + 1)
            try:
                found = self.place.store.compare_set("weightsync/generation", self._generation, following)
            except RuntimeError as cause:
                raise rank_lost() from cause
            self._generation = found.decode()
            self._link = Link(self.place, self._generation, patience)
        return self._link
