"""DTensors, and the stand-ins that pass for them: a rank's shard, and where it lies in the whole."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from .._errors import BadTensorError, quote
from .change import Change
from .partitioned import Span
from .quantized import flattened
from .region import Region, chunk, clip, joined, length_of
from .slot import Bits, Slot
from .torch import TorchSlot


def _region_of(name: str, tensor: Any) -> Region:
    whole = Region.whole(tuple(tensor.shape))
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Region(whole.shape, ((),) * len(whole.shape))
    axes = list(whole.axes)
    for placement, count, index in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if count == 1 or placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise BadTensorError(
                f"Tensor {quote(name)} is placed as {placement!r}, so no rank has its values. "
                "Redistribute it to Shard or Replicate."
            )
        # A strided shard is this rank's chunk of each of the parts into which another mesh dimension cuts the axis.
        runs, parts = axes[placement.dim], int(getattr(placement, "split_factor", 1))
        axes[placement.dim] = joined(sum((chunk(chunk(runs, parts, part), count, index) for part in range(parts)), ()))
    return Region(whole.shape, tuple(axes))


class ShardSlot(Slot):
    """It has the shape of the whole, and reads as zeros outside its region. Changes count the elements of `local`."""

    region: Region

    def __init__(self, name: str, shape: tuple[int, ...], region: Region, local: torch.Tensor, place: Hashable) -> None:
        self._tensor = local
        self._local = TorchSlot(name, local)
        self.name, self.shape, self.region = name, shape, region
        self.dtype, self.device = self._local.dtype, self._local.device
        self.memory = (place, self.dtype, shape, region)

    @property
    def local(self) -> Slot:
        return self._local

    @staticmethod
    def of(name: str, tensor: Any) -> "ShardSlot":
        local = tensor._local_tensor
        if isinstance(span := tensor.placements, Span):
            return ShardSlot._flat(name, tuple(tensor.shape), span.start, local, span.parameter)
        region = _region_of(name, tensor)
        if type(local).__name__ == "AsyncCollectiveTensor":
            local = local.wait()
        local = flattened(name, local).get(name, local)
        if (tuple(local.shape) or (1,)) != region.local_shape and (region.size or local.numel()):
            raise BadTensorError(
                f"The shard of {quote(name)} is {list(local.shape)}, but its placements give this rank "
                f"{list(region.local_shape)} of {list(tensor.shape)}. Pass the true shape to DTensor.from_local()."
            )
        TorchSlot(name, local)
        # An empty shard has no address, and must be tied on this rank as it is on the others.
        place = (local.untyped_storage()._cdata, local.storage_offset(), local.stride())
        return ShardSlot(name, tuple(tensor.shape), region, local.detach(), place)

    @staticmethod
    def _flat(name: str, shape: tuple[int, ...], start: int, local: torch.Tensor, place: Hashable) -> "ShardSlot":
        """A range of the elements is a region of the whole as a vector."""
        region = Region((math.prod(shape),), (joined(((start, start + len(local)),)),))
        return ShardSlot(name, shape, region, local, place)

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> "ShardSlot":
        """As `as_strided` of the whole, where that only selects, narrows and transposes."""
        whole, place = self.region.shape, (self.memory, strides, offset)
        if len(whole) < len(self.shape):
            if not torch.empty_strided(shape, strides, device="meta").is_contiguous():
                raise not_in_place(self.name)
            low, high = self.region.before(offset), self.region.before(offset + math.prod(shape))
            return self._flat(self.name, shape, self.region.extent[0] + low - offset, self._tensor[low:high], place)
        steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
        origin = [offset // step % size for step, size in zip(steps, whole, strict=True)]
        along = {step: axis for axis, step in enumerate(steps) if whole[axis] > 1}
        sources = {at: along.get(stride, -1) for at, stride in enumerate(strides) if shape[at] > 1}
        extents = {axis: shape[at] for at, axis in sources.items()}
        if -1 in extents or any(origin[axis] + extent > whole[axis] for axis, extent in extents.items()):
            raise not_in_place(self.name)
        clipped = [
            clip(runs, low, low + extents.get(at, 1)) for at, (runs, low) in enumerate(zip(self.region.axes, origin))
        ]
        if not all(runs for runs, _ in clipped):
            nothing = Region(shape or (1,), ((),) * len(shape or (1,)))
            return ShardSlot(self.name, shape, nothing, self._tensor.new_empty(0), place)
        axes = tuple(clipped[sources[at]][0] if at in sources else ((0, 1),) for at in range(len(shape) or 1))
        tensor = self._tensor
        local = tensor.as_strided(
            [length_of(runs) for runs in axes],
            [tensor.stride(sources[at]) if at in sources else 1 for at in range(len(axes))],
            tensor.storage_offset() + sum(before * step for (_, before), step in zip(clipped, tensor.stride())),
        )
        return ShardSlot(self.name, shape, Region(shape or (1,), axes), local, place)

    def converts(self, dtype: str) -> bool:
        return self.local.converts(dtype)

    def check(self, changes: Sequence[Change]) -> None:
        self._local.check(changes)

    def write(self, changes: Sequence[Change]) -> None:
        self._local.write(changes)

    def read(self, dtype: str, start: int, stop: int) -> Bits:
        low, high = self.region.before(start), self.region.before(stop)
        own = self.local.read(dtype, low, high) if low < high else self.local.read(dtype, 0, 1)[:0]
        if high - low == stop - start:
            return own
        whole = np.zeros(stop - start, own.dtype) if self.device is None else own.new_zeros(stop - start)
        self.region.put(whole, own, start)
        return whole


def not_in_place(name: str) -> BadTensorError:
    return BadTensorError(
        f"Its library reorders {quote(name)} on loading in a way that cannot be followed across shards. "
        "Publish the model's state_dict() with new_layout=True, so that it has its names in memory."
    )
