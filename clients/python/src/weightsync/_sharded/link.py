"""Messages between ranks, over a gloo group that nothing else uses."""

import io
import pickle
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._errors import RankLostError

_UNUSED_TAG = 1


def rank_lost() -> RankLostError:
    """It says the same on every rank, whatever each saw."""
    return RankLostError(
        "A rank has died, or did not make the same call within `rank_timeout`. See the other ranks' logs. "
        "If only some ranks hold these weights, give their process group to connect()."
    )


class Place(NamedTuple):
    """This process, among the ranks of a process group. `members` are their ranks in the whole job."""

    store: Any
    rank: int
    members: list[int]


class Link:
    """It is made from the group's store alone, so the group may be NCCL's, and torch's count of groups is untouched."""

    def __init__(self, place: Place, key: str, patience: float) -> None:
        self.place = place
        self.is_severed = False
        try:
            store = dist.PrefixStore(f"weightsync/{key}", place.store)
            self._group = dist.ProcessGroupGloo(store, place.rank, len(place.members), timedelta(seconds=patience))
        except RuntimeError as cause:
            raise rank_lost() from cause

    def send(self, rank: int, message: object, patience: float) -> None:
        buffer = io.BytesIO()
        pickle.dump(message, buffer, pickle.HIGHEST_PROTOCOL)
        payload = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        self._move("send", torch.tensor([len(payload)], device="cpu"), rank, patience)
        self._move("send", payload, rank, patience)

    def receive(self, rank: int, patience: float) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._move("recv", length, rank, patience)
        payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._move("recv", payload, rank, patience)
        return pickle.loads(payload.numpy().data)

    def sever(self) -> None:
        """Wakes the ranks that wait for this one. gloo closes all of its connections when a wait runs out."""
        if self.is_severed:
            return
        self.is_severed = True
        for rank in set(range(len(self.place.members))) - {self.place.rank}:
            with suppress(RuntimeError):
                self._group.recv([torch.zeros(1, device="cpu")], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._group = None

    def _move(self, way: str, tensor: torch.Tensor, rank: int, patience: float) -> None:
        if self.is_severed:
            raise rank_lost()
        try:
            getattr(self._group, way)([tensor], rank, 0).wait(timedelta(seconds=patience))
        except RuntimeError as cause:
            raise rank_lost() from cause
