"""Notices that the caller's memory no longer holds what was written to it, as after an engine's sleep."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._part import Tensors
from ._weights import Weights, address_of, holders_of, sample_of, sampled_values

_ALWAYS_SAMPLED = 8


@dataclass
class _Mark:
    holder: Mapping[str, Any]
    key: str
    address: int
    dtype: object
    sample: bytes

    def holds(self, tensor: Any) -> bool:
        """Most of the sample must differ, so that a few writes of the caller's own do not count."""
        sample = sample_of(tensor)
        if sample == self.sample and tensor.dtype == self.dtype:
            return True
        now, before = sampled_values(sample, tensor.dtype), sampled_values(self.sample, self.dtype)
        if now.shape != before.shape:
            return False
        rounding = 0 if tensor.dtype == self.dtype else 0.02
        same = np.isclose(now, before, rtol=rounding, atol=rounding / 1e4, equal_nan=True)
        telling = same[before != 0] if before.any() else same
        return bool(2 * telling.sum() >= telling.size)


class Sentinel:
    """It keeps no tensor alive, since whoever replaces one may need its memory."""

    def __init__(self, weights: Weights, written: Iterable[Tensors]) -> None:
        addresses = {address_of(tensor) for tensors in written for tensor in tensors.values()} - {0}
        found = [
            ((path, key), holder, tensor)
            for path, holder in holders_of(weights)
            for key, tensor in holder.items()
            if address_of(tensor) in addresses
        ]
        found.sort(key=lambda each: -math.prod(each[2].shape))
        self._weights = weights
        self._marks = {
            name: _Mark(holder, name[1], address_of(tensor), tensor.dtype, sample_of(tensor))
            for name, holder, tensor in found
        }

    def is_readable(self) -> bool:
        """Quick: it samples the tensors that have moved, and the largest few."""
        for rank, mark in enumerate(self._marks.values()):
            tensor = mark.holder.get(mark.key)
            address = address_of(tensor)
            if address != mark.address or rank < _ALWAYS_SAMPLED:
                if not address or not mark.holds(tensor):
                    return False
                mark.address = address
        return True

    def is_patchable(self) -> bool:
        """It samples every tensor. One that was cast since may have lost bits that a patch would not bring back."""
        now = {(path, key): tensor for path, holder in holders_of(self._weights) for key, tensor in holder.items()}
        return all(
            address_of(now.get(name)) and now[name].dtype == mark.dtype and mark.holds(now[name])
            for name, mark in self._marks.items()
        )
