"""The leader's part in an upload: it gathers the ranks' pieces, a window at a time, into the daemon's format."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._errors import LayoutMismatchError, listed, quote
from .._offer import Head
from .._records import VersionRef
from .._region import Region, index_dtype, row_windows, tile
from .._slot import Array
from .._upload import Upload
from .ranks import LEADER, Crew
from .sender import Outline, Piece, Sender, Window
from .shards import WINDOW_BYTES, as_args, holders_of, widens, width_of

_RUN_BYTES = 2 << 20
_WHOLE_RUN = 0xFFFFFFFF
_MOST_IN_A_WINDOW = 1 << 31


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    regions: dict[int, Region]
    """By the rank that sends each."""


def agree(crew: Crew, sender: Sender, head: Head | None) -> dict[str, Tensor]:
    """Checks that the ranks have the same tensors, and all of each between them, and settles who sends what."""
    outlines = crew.ask(sender.prepare, head)
    for rank, outline in enumerate(outlines):
        if names := _differences(outlines[LEADER], outline):
            raise LayoutMismatchError(
                f"Ranks {crew.members[LEADER]} and {crew.members[rank]} disagree on the name, dtype, shape or tie of "
                f"{listed(map(quote, names))}. Give every rank the same model."
            )
    holders = holders_of(outline.regions.items() for outline in outlines)
    tensors = {}
    assigned: dict[int, list[str]] = {rank: [] for rank in range(len(outlines))}
    for name, (dtype, shape) in outlines[LEADER].specs.items():
        regions = {ranks[0]: region for region, ranks in holders.get(name, {}).items()}
        if not tile(regions.values(), shape):
            raise LayoutMismatchError(
                f"The ranks' shards of {quote(name)} overlap or leave gaps. Shard it alike on every rank, "
                "and give connect() a process group that has its whole device mesh."
            )
        tensors[name] = Tensor(dtype, shape, regions)
        for rank in regions:
            assigned[rank].append(name)
    crew.ask_some(sender.assign, as_args(assigned))
    return tensors


def _differences(one: Outline, other: Outline) -> list[str]:
    ours, theirs = ({**each.specs, **each.tied} for each in (one, other))
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]


def send(
    crew: Crew,
    sender: Sender,
    tensors: dict[str, Tensor],
    since: tuple[VersionRef, Head] | None,
    post: Callable[[Upload], Any],
    is_outdated: Callable[[Exception], bool],
) -> Any:
    """Sends the changes `since` a version. Without one, or if the daemon turns that down, it sends everything."""
    version, specs = (since[0], since[1].specs) if since else (None, {})
    unlike = {
        name
        for name, tensor in tensors.items()
        if name not in specs
        or tuple(specs[name]["shape"]) != tensor.shape
        or not (specs[name]["dtype"] == tensor.dtype or widens(specs[name]["dtype"], tensor.dtype))
    }
    counts = crew.ask(sender.compare, version, unlike if version else set())
    upload = sender.upload
    if version:
        runs = _runs(_gather(crew, sender, tensors, counts))
        try:
            return post(replace(upload, query={**upload.query, "since": version.id}, chunks=runs, is_exact=False))
        except Exception as error:
            if not is_outdated(error):
                raise
    gathered = _gather(crew, sender, tensors, None)
    return post(replace(upload, chunks=(piece.values.view(np.uint8) for _, piece in gathered)))


@dataclass(frozen=True)
class _Request:
    window: Window
    parts: dict[int, Region]
    """Of the ranks that have something to say of it."""
    bytes: int


def _requests(name: str, tensor: Tensor, counts: list[dict[str, int | None]] | None) -> Iterator[_Request]:
    size, width = math.prod(tensor.shape), width_of(tensor.dtype)
    if not size:
        return
    changed = {rank: counts[rank][name] if counts else None for rank in tensor.regions}
    elements = sum(tensor.regions[rank].size if count is None else count for rank, count in changed.items())
    cost = elements * (np.dtype(index_dtype(size)).itemsize + width)
    is_whole = cost >= size * width
    cost = min(cost, size * width)
    count = max(-(-cost // WINDOW_BYTES), -(-size // _MOST_IN_A_WINDOW))
    for low, high in row_windows(tensor.shape, count):
        parts = {
            rank: each.rows(low, high)[0] for rank, each in tensor.regions.items() if is_whole or changed[rank] != 0
        }
        yield _Request(
            Window(name, low, high, is_whole), {rank: each for rank, each in parts.items() if each.size}, cost // count
        )


def _batches(tensors: dict[str, Tensor], counts: list[dict[str, int | None]] | None) -> Iterator[list[_Request]]:
    batch: list[_Request] = []
    total = 0
    for name, tensor in tensors.items():
        for request in _requests(name, tensor, counts):
            if batch and total + request.bytes > WINDOW_BYTES:
                yield batch
                batch, total = [], 0
            batch.append(request)
            total += request.bytes
    yield batch


def _gather(
    crew: Crew, sender: Sender, tensors: dict[str, Tensor], counts: list[dict[str, int | None]] | None
) -> Iterator[tuple[int, Piece]]:
    """Each window in turn: how many elements it has, and all of them or the changed ones."""
    for batch in _batches(tensors, counts):
        asked: dict[int, list[Window]] = {}
        for request in batch:
            for rank in request.parts:
                asked.setdefault(rank, []).append(request.window)
        given = {rank: iter(pieces) for rank, pieces in crew.ask_some(sender.give, as_args(asked)).items()}
        for request in batch:
            window, tensor = request.window, tensors[request.window.name]
            size = (window.high - window.low) * math.prod(tensor.shape[1:])
            pieces = [(part, next(given[rank])) for rank, part in request.parts.items()]
            yield size, (_join_whole if window.is_whole else _join_sparse)(pieces, size, f"<i{width_of(tensor.dtype)}")


def _join_whole(pieces: list[tuple[Region, Piece]], size: int, dtype: str) -> Piece:
    if len(pieces) == 1:
        return pieces[0][1]
    values = np.empty(size, dtype)
    for part, piece in pieces:
        part.put(values, piece.values)
    return Piece(values)


def _join_sparse(pieces: list[tuple[Region, Piece]], _: int, dtype: str) -> Piece:
    places = [part.to_whole(np.arange(part.size)) if piece.indices is None else piece.indices for part, piece in pieces]
    indices = np.concatenate([np.empty(0, np.int64), *places])
    order = np.argsort(indices, kind="stable")
    return Piece(np.concatenate([np.empty(0, dtype), *(piece.values for _, piece in pieces)])[order], indices[order])


def _runs(windows: Iterator[tuple[int, Piece]]) -> Iterator[Array]:
    """As docs/control-api.md has them."""
    for size, piece in windows:
        values, indices, width = piece.values, piece.indices, piece.values.itemsize
        for start in range(0, size, _RUN_BYTES // width):
            stop = min(size, start + _RUN_BYTES // width)
            if indices is None:
                yield np.array([(stop - start) * width, _WHOLE_RUN], "<u4").view(np.uint8)
                yield values[start:stop].view(np.uint8)
            else:
                first, last = np.searchsorted(indices, [start, stop])
                words = np.concatenate([[(stop - start) * width, last - first], indices[first:last] - start])
                yield words.astype("<u4").view(np.uint8)
                yield values[first:last].view(np.uint8)
