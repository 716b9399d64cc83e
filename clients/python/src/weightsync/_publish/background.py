"""The queue behind `async_publish`: steps that have been compared, sent in order by one thread."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from .._errors import BadArgumentError, log, quote
from .._records import Published

_STEPS = 2
"""One that is being sent, and the next."""

Prepared = tuple[Callable[[], Published], Callable[[], None]]
"""What sends a step, and what lets go of it."""


class _Pending(Future[Published]):
    """Notes whether anyone has asked how it ended."""

    was_seen = False

    def result(self, timeout: float | None = None) -> Published:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error


class Background:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[tuple[str, Prepared, _Pending]] = []
        """The first is being sent."""
        self._unsettled: dict[_Pending, str] = {}
        """Those too, until their callbacks have run."""
        self._comparing = 0
        self._failed: list[tuple[_Pending, BaseException]] = []
        self._sender: threading.Thread | None = None

    def add(self, model: str, step: object, prepare: Callable[[], Prepared], can_cancel: bool = True) -> _Pending:
        """Waits for a place in the queue, and then calls `prepare`."""
        with self._changed:
            self._wait(lambda: len(self._queue) + self._comparing < _STEPS)
            self._comparing += 1
        future = _Pending()
        if not can_cancel:
            future.set_running_or_notify_cancel()
        try:
            prepared = prepare()
            with self._changed:
                self._queue.append((quote(model) + ("" if step is None else f" at step {step}"), prepared, future))
                self._unsettled[future] = model
                if not self._sender:
                    # Not a daemon thread, so a program that just ends still sends its last step.
                    self._sender = threading.Thread(target=self._run, name="weightsync-publisher", daemon=False)
                    self._sender.start()
        finally:
            with self._changed:
                self._comparing -= 1
                self._changed.notify_all()
        return future

    def wait(self, model: str | None = None) -> None:
        """For those that are queued now, of one model or of all."""
        with self._changed:
            # A callback does not wait for its own future.
            is_callback = threading.current_thread() is self._sender
            futures = [future for future, name in self._unsettled.items() if model in (None, name)]
            futures = [future for future in futures if not (is_callback and future.done())]
            self._wait(lambda: not any(future in self._unsettled for future in futures))

    def close(self) -> None:
        """Raises the first failure that nobody has looked at."""
        atexit.unregister(self.close)
        with self._changed:
            unseen = [error for future, error in self._failed if not future.was_seen]
            self._failed = []
        if unseen:
            raise unseen[0]

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        if threading.current_thread() is self._sender and not is_ready():
            raise BadArgumentError("A future's callback cannot wait for later publishes. Make this call elsewhere.")
        self._changed.wait_for(is_ready)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._sender = None
                    return
                label, (send, close), future = self._queue[0]
            is_wanted = future.running() or future.set_running_or_notify_cancel()
            settle = self._attempt(label, send, future) if is_wanted else None
            close()
            with self._changed:
                del self._queue[0], send, close
                self._changed.notify_all()
            try:
                if settle:
                    settle()
            finally:
                with self._changed:
                    del self._unsettled[future]
                    self._changed.notify_all()

    def _attempt(self, label: str, send: Callable[[], Published], future: _Pending) -> Callable[[], None]:
        """Returns what settles the future, and so runs its callbacks."""
        try:
            return partial(future.set_result, send())
        except BaseException as error:
            log.error("Publishing %s failed: %s", label, error)
            # Its frames would keep the step alive for as long as the future.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            with self._changed:
                self._failed = [each for each in self._failed if not each[0].was_seen] + [(future, error)]
            atexit.unregister(self.close)
            atexit.register(self.close)
            return partial(future.set_exception, error)
