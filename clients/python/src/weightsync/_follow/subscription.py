"""Updates for an engine with a loader of its own: as a loop, or to be polled and then acked or failed."""

import math
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from .._control.daemon import Daemon, Deadline
from .._control.download import download_patches, download_tensors
from .._control.frames import Spec
from .._errors import BadArgumentError, StoppedError, describe
from .._records import Version
from .._tensors.change import Array, Change, merged
from .subscriber import Subscriber


@dataclass(frozen=True)
class Patch:
    """Set `tensor.reshape(-1)[indices] = values`. The indices are int64, and ascend."""

    indices: Any
    values: Any
    shape: tuple[int, ...]
    """That of the whole tensor."""


@dataclass(frozen=True)
class Pending:
    """A version that waits for `ack` or `fail`."""

    version: Version
    changed: dict[str, Any]
    """Whole tensors, and in the sparse form `Patch`es too."""
    complete: bool
    """Whether it has every tensor, whole."""


class Subscription(Subscriber):
    """Made by `Mesh.subscribe`. A thread downloads the next version, once the last has been acked or failed."""

    _kind, _remedy = "subscription", "Call subscribe() again."

    def __init__(self, daemon: Daemon, model: str, make: Callable[[str, Array], Any], tree: bool, sparse: bool) -> None:
        super().__init__(daemon, model)
        self._make, self._tree, self._is_sparse = make, tree, sparse
        self._pending: Pending | None = None

    def poll(self, timeout: float | None = 0) -> Pending | None:
        """The version that is to be loaded, or None if there is none within `timeout`. It stays until it is settled."""
        self._check_process()
        left = Deadline(timeout).left
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._ended, left)
            if self._ended:
                raise self._ended.with_traceback(None)
            return self._pending

    def ack(self, pending: Pending) -> None:
        """Says that the engine serves it. The next update is relative to it."""
        self._answer(pending, lambda: self._hold(pending.version))

    def fail(self, pending: Pending, cause: BaseException | str) -> None:
        """Tells `status` and the waiting publisher why not. It comes again after a back-off, with every tensor."""

        def report() -> None:
            self._held = None
            self._fail(pending.version, describe(cause), retry=True)

        self._answer(pending, report)

    def _answer(self, pending: Pending, report: Callable[[], None]) -> None:
        with self._changed:
            if pending is None or pending is not self._pending:
                raise BadArgumentError("Only what poll() last returned can be acked or failed, and only once.")
            report()
            self._pending = None
            self._changed.notify_all()

    def _loop(self) -> Generator[tuple[Version, dict[str, Any]], None, None]:
        with self, suppress(StoppedError):
            self._start()
            while pending := self.poll(None):
                yield pending.version, pending.changed
                self.ack(pending)
                del pending

    def _take(self) -> bool:
        pending = self._download(self._held.id if self._held else None)
        if pending.version == self._held:
            return False
        with self._changed:
            self._pending, self._has_answer = pending, True
            del pending
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pending or self._daemon.closed.is_set())
        return True

    def _download(self, since: str | None) -> Pending:
        if self._is_sparse and since:
            with download_patches(self._daemon, self._model, since=since, tree=self._tree) as patches:
                if not patches.is_complete:
                    by_name = groupby(patches.changes(), itemgetter(0))
                    made = {name: self._join([each for _, each in its], patches.layout[name]) for name, its in by_name}
                    changed = {name: made[spec.owner] for name, spec in patches.layout.items() if spec.owner in made}
                    return Pending(patches.version, changed, False)
        with download_tensors(self._daemon, self._model, since=since, tree=self._tree) as tensors:
            made = {name: self._make(dtype, bits) for name, dtype, bits in tensors}
        return Pending(tensors.version, {name: made[of] for name, of in tensors.owners.items()}, tensors.is_complete)

    def _join(self, changes: list[Change], spec: Spec) -> Any:
        dtype, shape, size = spec.dtype, spec.shape, math.prod(spec.shape)
        if sum(len(each.bits) for each in changes if each.indices is None) == size:
            return self._make(dtype, np.concatenate([each.bits for each in changes]).reshape(shape))
        patch = merged(changes, 0, size)
        return Patch(self._make("I64", np.asarray(patch.indices, np.int64)), self._make(dtype, patch.bits), shape)
