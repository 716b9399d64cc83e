"""Notices, cheaply enough for every read, that the caller's tensors may have been replaced, as by an engine's sleep."""

import math
from collections.abc import Iterable

from .._libraries.part import Tensors
from .._tensors.slot import shard_of
from .._tensors.weights import Weights, address_of, holders_of, slot_of

_WATCHED = 64


class Tripwire:
    """It only says when to look at the sums. It keeps no tensor alive: whoever replaces one may need its memory."""

    def __init__(self, weights: Weights, written: Iterable[Tensors]) -> None:
        self.addresses = addresses = {address_of(tensor) for tensors in written for tensor in tensors.values()} - {0}
        self._marks = [
            (holder, key, address)
            for holder in holders_of(weights)
            for key, tensor in holder.items()
            if tensor is not None and (address := address_of(tensor)) in addresses
        ]
        self._largest = max(self._marks, key=lambda mark: math.prod(mark[0][mark[1]].shape), default=None)
        self._seen: object = None

    def arm(self) -> None:
        """Refreshing what a module derives may have moved some."""
        self._marks = [(holder, key, address_of(holder.get(key))) for holder, key, _ in self._marks]
        self._seen = self._look()

    def watched(self) -> set[int]:
        return {address_of(holder.get(key)) for holder, key, _ in self._marks} - {0}

    def has_moved(self) -> bool:
        """It does not use the device."""
        return any(address_of(holder.get(key)) != address for holder, key, address in self._marks)

    def is_tripped(self) -> bool:
        return self.has_moved() or self._look() != self._seen

    def _look(self) -> object:
        """Memory that is wiped keeps its address, so a few values of the largest tensor are watched too."""
        if not self._largest:
            return None
        holder, key, _ = self._largest
        slot = slot_of(key, shard_of(holder[key]))
        size = math.prod(slot.shape)
        return slot.read(slot.dtype, size // 2, min(size, size // 2 + _WATCHED)).tolist()
