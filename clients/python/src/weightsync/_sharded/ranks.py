"""One call on every rank. The first rank leads: it talks to the daemon, and asks the others to do their parts.

The others only answer, until they are told the outcome. So whatever fails, and wherever, all hear the same.
"""

import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, ParamSpec, TypeVar

from .._errors import BadArgumentError, RankLostError, WeightSyncError, error_of, listed, log
from .link import Link, Place, rank_lost

P = ParamSpec("P")
T = TypeVar("T")

LEADER = 0


@dataclass(frozen=True)
class _Failure:
    code: str
    message: str
    retryable: bool
    details: dict[str, Any]

    @staticmethod
    def of(error: Exception) -> "_Failure":
        if isinstance(error, WeightSyncError):
            return _Failure(error.code, str(error), error.retryable, error.details)
        return _Failure("internal", f"The call failed with {type(error).__name__}: {error}", False, {})

    def error(self) -> WeightSyncError:
        return error_of(self.code, self.message, self.retryable, self.details)


@dataclass(frozen=True)
class _Question:
    """For a method of the rank's worker of that class."""

    worker: str
    method: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class _Outcome:
    value: Any
    severs: bool


class _Workers:
    def __init__(self, workers: Sequence[object]) -> None:
        self._by_class = {type(worker).__name__: worker for worker in workers}
        self.cause: Exception | None = None
        """The last that this rank raised, for its traceback."""

    def answer(self, question: _Question | None) -> Any:
        if question is None:
            return None
        try:
            return getattr(self._by_class[question.worker], question.method)(*question.args)
        except Exception as error:
            self.cause = error
            return _Failure.of(error)


class Crew:
    """The ranks, as the leader sees them. A method stands for the same one of each rank's own worker."""

    def __init__(self, link: Link, patience: float, workers: _Workers) -> None:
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
        answers = self._exchange({rank: _Question(worker, method.__name__, each) for rank, each in args.items()})
        failures = {rank: answer for rank, answer in answers.items() if isinstance(answer, _Failure)}
        for rank, failure in failures.items():
            if sum(other.message == failure.message for other in failures.values()) < len(self.members):
                failure = replace(failure, message=f"On rank {self.members[rank]}: {failure.message}")
            raise failure.error()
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
            answers = {LEADER: self._workers.answer(questions.get(LEADER))}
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


@dataclass(frozen=True)
class Beat:
    """What the leader does at intervals, on a thread of its own, while it is busy with the daemon."""

    every: float
    act: Callable[[Crew], None]


def run(
    link: Link, patience: float, workers: Sequence[object], lead: Callable[[Crew], T], beat: Beat | None = None
) -> T:
    """Returns on every rank what `lead` returns on the first, or raises what it raises."""
    mine = _Workers(workers)
    try:
        if link.place.rank == LEADER:
            value = _lead(Crew(link, patience, mine), lead, beat or Beat(patience / 4, Crew.keep_alive), mine)
        else:
            value = _serve(link, patience, mine)
    except BaseException:
        link.sever()
        raise
    if isinstance(value, _Failure):
        raise value.error() from mine.cause
    result: T = value
    return result


def _lead(crew: Crew, lead: Callable[[Crew], Any], beat: Beat, mine: _Workers) -> Any:
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(beat.every):
            with suppress(RankLostError):
                beat.act(crew)

    thread = threading.Thread(target=keep_beating, name="weightsync-ranks", daemon=True)
    # Python 3.12 starts no thread once the program is ending.
    with suppress(RuntimeError):
        thread.start()
    try:
        value = lead(crew)
    except Exception as error:
        value, mine.cause = _Failure.of(error), mine.cause or error
    finally:
        done.set()
        if thread.ident:
            thread.join()
    crew._finish(value)
    return value


def _serve(link: Link, patience: float, mine: _Workers) -> Any:
    while not isinstance(message := link.receive(LEADER, patience), _Outcome):
        link.send(LEADER, mine.answer(message), patience)
    if message.severs:
        link.sever()
    return message.value


class Task:
    """A worker that has one thing to do."""

    def __init__(self, work: Callable[..., Any]) -> None:
        self._work = work

    def do(self, *args: Any) -> Any:
        return self._work(*args)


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
        with cls._finding:
            if group not in cls._known:
                cls._known[group] = Ranks(Place.within(group))
            return cls._known[group]

    def call(
        self,
        patience: float,
        describe: Callable[[], Mapping[str, object]],
        workers: Sequence[object],
        lead: Callable[[Crew], T],
    ) -> T:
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
