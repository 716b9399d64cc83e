"""Updates for an engine with a loader of its own: as a loop, or to be polled and then acked or failed."""

import atexit
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._bodies import Update
from ._daemon import Deadline
from ._errors import BadArgumentError, StoppedError, WeightSyncError, describe
from ._feed import Feed
from ._records import Version
from ._slot import Change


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


def pending_versions(
    feed: Feed, make: Callable[[Change], Any], first_by: Deadline
) -> Generator[Pending | None, None, None]:
    """None means that the daemon has nothing new."""
    shapes: dict[str, tuple[int, ...]] = {}

    def convert(name: str, change: Change) -> Any:
        if change.indices is None:
            shapes[name] = change.bits.shape
            return make(change)
        indices = make(Change("I64", change.indices.astype(np.int64)))
        return Patch(indices, make(Change(change.dtype, change.bits)), shapes[name])

    def pending(update: Update) -> Pending:
        made = {name: convert(name, change) for name, change in update.changes.items()}
        update.changes.clear()
        changed = {name: made[owner] for name, owner in update.owners.items() if owner in made}
        return Pending(update.version, changed, update.complete)

    with closing(feed.updates(first_by)) as updates:
        for update in updates:
            yield pending(update) if update else None


class Subscription:
    """Made by `Mesh.subscribe`. A thread downloads the next version, once the last has been acked or failed."""

    def __init__(self, feed: Feed, make: Callable[[Change], Any], first_by: Deadline) -> None:
        self._feed = feed
        self._changed = threading.Condition()
        self._pending: Pending | None = None
        self._has_answer = False
        self._ended: WeightSyncError | None = None
        self._thread = threading.Thread(
            target=self._run, args=(make, first_by), name="weightsync-subscription", daemon=True
        )
        # A thread that is still inside torch when the interpreter shuts down aborts the process.
        atexit.register(self.close)
        self._thread.start()

    def poll(self, timeout: float | None = 0) -> Pending | None:
        """The version that is to be loaded, or None if there is none within `timeout`. It stays until it is settled."""
        left = Deadline(timeout).left
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._ended, left)
            if self._ended:
                raise self._ended.with_traceback(None)
            return self._pending

    def ack(self, pending: Pending) -> None:
        """Says that the engine serves it. The next update is relative to it."""
        self._settle(pending, lambda: self._feed.hold(pending.version))

    def fail(self, pending: Pending, cause: BaseException | str) -> None:
        """Tells `status` and the waiting publisher why not. It comes again after a back-off, with every tensor."""

        def report() -> None:
            self._feed.held = None
            self._feed.fail(pending.version, describe(cause), retry=True)

        self._settle(pending, report)

    def close(self) -> None:
        """Detaches from the daemon."""
        self._feed.daemon.close()
        with self._changed:
            self._changed.notify_all()
        self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _await_start(self) -> None:
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._has_answer or self._ended)
            self.poll()
        except BaseException:
            self.close()
            raise

    def _settle(self, pending: Pending, report: Callable[[], None]) -> None:
        with self._changed:
            if pending is None or pending is not self._pending:
                raise BadArgumentError("Only what poll() last returned can be acked or failed, and only once.")
            report()
            self._pending = None
            self._changed.notify_all()

    def _run(self, make: Callable[[Change], Any], first_by: Deadline) -> None:
        ended: WeightSyncError = StoppedError("The subscription has been closed. Call subscribe() again.")
        try:
            with closing(pending_versions(self._feed, make, first_by)) as versions:
                for pending in versions:
                    with self._changed:
                        self._pending, self._has_answer = pending, True
                        del pending
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: not self._pending or self._feed.daemon.closed.is_set())
        except Exception as error:
            ended = error if isinstance(error, WeightSyncError) else WeightSyncError(describe(error))
        finally:
            with self._changed:
                self._ended = ended
                self._changed.notify_all()
