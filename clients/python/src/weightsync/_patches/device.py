"""The passes on a device, in torch: a run at a time, on the caller's stream, with copies on streams of their own."""

from collections.abc import Generator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from .._tensors.change import Array, Change, is_sparse
from .runs import KEYS, Found, Kept, Run, Undo


def _staging(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory for copies to and from a device: pinned for CUDA, and by that device's own context."""
    if device.type != "cuda":
        return torch.empty(count, dtype=dtype, device="cpu")
    with torch.cuda.device(device):
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


class _Lane:
    """Copies between the host and CUDA, beside the current stream's work. For other devices it just copies."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, target: torch.Tensor, source: torch.Tensor, *, is_ready: bool = False) -> torch.Tensor:
        """It begins after what the current stream has queued, unless the source `is_ready`."""
        if not self._stream:
            return target.copy_(source)
        if not is_ready:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        (target if source.is_cpu else source).record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            return target.copy_(source, non_blocking=True)

    def to_host(self, source: torch.Tensor, *, is_ready: bool = False) -> Array:
        target = _staging(len(source), source.dtype, self._device)
        return np.asarray(self.copy(target, source, is_ready=is_ready).numpy())

    def mark(self) -> Any:
        """An event for the copies so far, if they need one."""
        return self._stream.record_event() if self._stream else None

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()


@cache
def _keys(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(KEYS).to(device)


def _join(run: Run) -> torch.Tensor:
    parts, zeros = [], None
    for piece, (low, high) in zip(run.pieces, pairwise(run.offsets)):
        parts.append(bits := piece.read(piece.start, piece.stop))
        if padding := (high - low) // bits.element_size() - len(bits):
            zeros = bits.new_zeros(run.row // bits.element_size()) if zeros is None else zeros
            parts.append(zeros[:padding])
    return torch.cat(parts)


def _row_sums(joined: torch.Tensor, row: int) -> torch.Tensor:
    """CUDA has no product of integer matrices."""
    words = joined.view(torch.int64).view(-1, row // 8)
    low, high = _keys(joined.device)[:, : row // 8]
    return (words >> 32).mul_(high).addcmul_(words, low).sum(1)


def _row_counts(mask: torch.Tensor, rows: int) -> torch.Tensor:
    """A sum of booleans would first widen each to 64 bits. Here eight are added at once, too few times to carry."""
    words = mask.view(torch.int64).view(rows, -1)
    return words.view(rows, -1, min(128, words.shape[1])).sum(2).view(torch.uint8).sum(1)


def _by_piece(run: Run, by_row: Array) -> list[Array]:
    return [by_row[low // run.row : high // run.row] for low, high in pairwise(run.offsets)]


def sums(runs: Sequence[Run]) -> list[list[Array]]:
    """It waits for the device once."""
    with torch.inference_mode():
        rows = [_row_sums(_join(run), run.row) for run in runs]
        by_run = torch.cat(rows).cpu().split([len(each) for each in rows])
    return [_by_piece(run, each.numpy()) for run, each in zip(runs, by_run)]


def _find(run: Run, kept: Kept, new: torch.Tensor, old: torch.Tensor, down: _Lane, undo: Undo | None) -> Found:
    """It waits for the device twice: for the counts, and in `nonzero`. The patches are there once `down` is done."""
    width, rows = new.element_size(), run.offsets[-1] // run.row
    mask = new != old
    row_sums, row_counts = torch.stack([_row_sums(new, run.row), _row_counts(mask, rows)]).cpu().numpy()
    offsets = np.array(run.offsets)
    counts = np.add.reduceat(row_counts, offsets[:-1] // run.row)
    sparse = is_sparse(counts, np.array([piece.stop - piece.start for piece in run.pieces]), width)
    ends = np.cumsum(counts * sparse).tolist()
    indices, bits, before = np.empty(0, np.int32), np.empty(0, f"i{width}"), np.empty(0, f"i{width}")
    if ends[-1]:
        by_row = np.repeat([offsets[:-1] // width, sparse], np.diff(offsets) // run.row, axis=1)
        starts, is_wanted = torch.from_numpy(by_row).to(new.device)
        if not sparse.all():
            mask.view(rows, -1).logical_and_(is_wanted.bool().unsqueeze(1))
        places = mask.nonzero().view(-1)
        indices = down.to_host((places - starts[places // (run.row // width)]).int())
        bits = down.to_host(new[places])
        before = bits if undo is None else old[places].cpu().numpy()
    found: Found = []
    for at, ((_, dtype, _, start, stop, _), sums) in enumerate(zip(run.pieces, _by_piece(run, row_sums))):
        own = slice(ends[at - 1] if at else 0, ends[at])
        patch = Change(dtype, start, stop, bits[own], indices[own].view("u4")) if sparse[at] else None
        if undo is not None:
            whole = old[run.offsets[at] // width :][: stop - start]
            lost = before[own] if patch else whole.to("cpu", copy=True).numpy()
            undo[kept, run.offsets[at]] = Change(dtype, start, stop, lost, patch.indices if patch else None)
        found.append((patch, sums))
    return found


def compare(jobs: Sequence[tuple[Run, Kept]], on_device: bool, undo: Undo | None) -> Generator[Found, None, None]:
    """While one run is compared, the next one's copy comes up from the host, and the last one goes down."""
    device = jobs[0][0].device
    up, down = _Lane(device), _Lane(device)

    def lift(at: int) -> tuple[torch.Tensor, Any]:
        memory = jobs[at][1].memory if at < len(jobs) else None
        if memory is None or on_device:
            return memory, None
        return up.copy(torch.empty(len(memory), dtype=torch.uint8, device=device), memory), up.mark()

    def advance(run: Run, kept: Kept, old: torch.Tensor, arrival: Any) -> tuple[Found, Any]:
        new = _join(run)
        if arrival:
            torch.cuda.current_stream(device).wait_event(arrival)
        if old is None:
            found: Found = [(None, each) for each in _by_piece(run, _row_sums(new, run.row).cpu().numpy())]
        else:
            found = _find(run, kept, new, old.view(new.dtype), down, undo)
        data = new.view(torch.uint8)
        if on_device:
            kept.memory = data
        elif any(not patch or len(patch.bits) for patch, _ in found):
            kept.memory = down.copy(_staging(len(data), torch.uint8, device) if old is None else kept.memory, data)
        return found, down.mark()

    try:
        with torch.inference_mode():
            coming = lift(0)
        leaving: list[tuple[Found, Any]] = []
        for at, job in enumerate(jobs):
            with torch.inference_mode():
                old, coming = coming, lift(at + 1)
                leaving.append(advance(*job, *old))
            del old
            while len(leaving) > (at + 1 < len(jobs)):
                found, departure = leaving.pop(0)
                if departure:
                    departure.synchronize()
                yield found
    finally:
        up.wait()
        down.wait()


def fetch(memory: torch.Tensor, is_ready: bool = True) -> Array:
    """In host memory. What `is_ready`, as a baseline is, does not wait for what the trainer has queued since."""
    if memory.is_cpu:
        return np.asarray(memory.numpy())
    lane = _Lane(memory.device)
    with torch.inference_mode():
        data = lane.to_host(memory, is_ready=is_ready)
    lane.wait()
    return data
