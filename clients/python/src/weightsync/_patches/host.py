"""The passes over host memory, in NumPy: a span at a time, so that it stays in the cache, and on several threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from .._tensors.change import Array, Change, is_sparse
from .runs import BLOCK_BYTES, KEYS, SPAN_BYTES, Found, Kept, Run, Undo

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8
_WORDS = BLOCK_BYTES // 8
_scratch = threading.local()


def _in_order(work: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """The caller works too. Threads last for one call, so a fork or the end of the program finds no pool."""
    results: list[Future[R]] = [Future() for _ in items]
    waiting = deque(zip(items, results))

    def work_until(is_enough: Callable[[], bool]) -> None:
        with suppress(IndexError):
            while not is_enough():
                item, result = waiting.popleft()
                try:
                    result.set_result(work(item))
                except Exception as error:
                    result.set_exception(error)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    helpers = []
    try:
        # Python 3.12 starts no thread once the program is ending.
        with suppress(RuntimeError):
            for _ in range(min(cores, _MOST_THREADS, len(items)) - 1):
                helper = threading.Thread(target=work_until, args=(lambda: False,), name="weightsync-pass", daemon=True)
                helper.start()
                helpers.append(helper)
        for result in results:
            work_until(result.done)
            yield result.result()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()


def _spare(size: int) -> Array:
    """The thread's own, since new memory is slow to touch."""
    if not hasattr(_scratch, "memory"):
        _scratch.memory = np.empty(SPAN_BYTES, np.uint8)
    memory: Array = _scratch.memory
    return memory[:size]


def block_sums(bits: Array) -> Array:
    data = bits.view(np.uint8)
    words = (np.concatenate([data, np.zeros(-len(data) % 8, np.uint8)]) if len(data) % 8 else data).view(np.int64)
    high = np.right_shift(words, 32, out=_spare(words.nbytes).view(np.int64) if words.nbytes <= SPAN_BYTES else None)
    rows, rest = divmod(len(words), _WORDS)
    sums, full = np.zeros(rows + bool(rest), np.int64), rows * _WORDS
    for each, keys in zip((words, high), KEYS):
        if rows:
            sums[:rows] += np.einsum("ij,j->i", each[:full].reshape(rows, _WORDS), keys)
        if rest:
            sums[rows:] += np.einsum("j,j", each[full:], keys[:rest])
    return sums


def _differences(new: Array, old: Array) -> Array | None:
    """None if there are many."""
    mask = _spare(len(new) + -len(new) % 8).view(bool)
    mask[len(new) :] = False
    np.not_equal(new, old, out=mask[: len(new)])
    # Looking at eight at a time first is far quicker than `nonzero` alone. So is its way with masks of which over a
    # tenth is set, which does not branch: hence the padding.
    eights = mask.view(np.int64)
    marks = np.ones(len(eights) * 9 // 8, bool)
    count = np.count_nonzero(np.not_equal(eights, 0, out=marks[: len(eights)]))
    is_few = partial(is_sparse, elements=len(new), width=new.itemsize)
    if not is_few(8 * count) and not is_few(np.count_nonzero(mask)):
        return None
    marked = marks.nonzero()[0][:count]
    within = eights.take(marked).view(bool).nonzero()[0]
    indices: Array = (marked << 3).take(within >> 3)
    indices |= within & 7
    return indices


def sums(runs: Sequence[Run]) -> list[list[Array]]:
    return list(_in_order(lambda run: [block_sums(each.read(each.start, each.stop)) for each in run.pieces], runs))


def compare(jobs: Sequence[tuple[Run, Kept]], on_device: bool, undo: Undo | None) -> Generator[Found, None, None]:
    """Brings each copy up to date."""

    def work(job: tuple[Run, Kept]) -> Found:
        run, kept = job
        is_new = kept.memory is None
        memory = np.empty(run.offsets[-1], np.uint8) if is_new else kept.memory
        found: Found = []
        for (_, dtype, _, start, stop, read), offset in zip(run.pieces, run.offsets):
            new = read(start, stop)
            old = memory[offset : offset + new.nbytes].view(new.dtype)
            indices = None if is_new else _differences(new, old)
            if undo is not None and not is_new:
                lost = old.copy() if indices is None else old[indices]
                undo[kept, offset] = Change(dtype, start, stop, lost, indices)
            patch = None if indices is None else Change(dtype, start, stop, new.take(indices), indices.astype("u4"))
            old[indices if patch else slice(None)] = patch.bits if patch else new
            found.append((patch, block_sums(new)))
        kept.memory = memory
        return found

    return _in_order(work, jobs)


def fetch(memory: Array, is_ready: bool = True) -> Array:
    return memory
