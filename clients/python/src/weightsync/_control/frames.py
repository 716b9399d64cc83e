"""The stream of patches, which is the same in both directions. docs/control-api.md has the format."""

import json
import struct
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._tensors.change import Array, Change
from .daemon import Frames

HEADER = struct.Struct("<IIQII")
"""Type, tensor, offset, length and count."""
TENSORS, WHOLE, PATCH, END = 1, 2, 3, 4


class Spec(NamedTuple):
    owner: str
    """The tensor that it is tied to, or else itself."""
    dtype: str
    shape: tuple[int, ...]


Layout = dict[str, Spec]
Changes = Iterable[tuple[str, Change]]


def layout_of(tensors: list[dict[str, Any]]) -> Layout:
    return {one["name"]: Spec(one.get("tiedTo", one["name"]), one["dtype"], tuple(one["shape"])) for one in tensors}


def _padded(array: Array) -> Frames:
    yield array.view(np.uint8).data
    if array.nbytes % 8:
        yield bytes(-array.nbytes % 8)


def encode(
    layout: Layout,
    buffers: Collection[str],
    facts: Mapping[str, object],
    changes: Changes,
    sums: Callable[[], list[Array]],
) -> Frames:
    """`changes` cover the untied tensors, in order. `sums` is called after the last of them."""
    tensors = [
        {"name": name, "dtype": dtype, "shape": shape}
        | ({} if owner == name else {"tiedTo": owner})
        | ({"buffer": True} if name in buffers else {})
        for name, (owner, dtype, shape) in layout.items()
    ]
    text = json.dumps({"tensors": tensors, **facts}).encode()
    yield HEADER.pack(TENSORS, 0, 0, len(text), 0) + text + bytes(-len(text) % 8)
    numbers = {name: number for number, name in enumerate(layout)}
    for name, (_, start, stop, bits, indices) in changes:
        place = (numbers[name], start * bits.itemsize, (stop - start) * bits.itemsize)
        if indices is None:
            yield HEADER.pack(WHOLE, *place, 0)
        else:
            yield HEADER.pack(PATCH, *place, len(indices))
            yield from _padded(indices)
        yield from _padded(bits)
    every = np.concatenate([np.empty(0, np.int64), *sums()])
    yield HEADER.pack(END, 0, 0, 0, len(every)) + every.tobytes()
