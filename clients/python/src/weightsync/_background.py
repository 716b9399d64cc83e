"""The queue behind `async_publish`: copies of the weights, sent in order by one thread."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np

from ._errors import BadArgumentError, quote
from ._records import Published
from ._slot import Array
from ._upload import Upload
from ._warnings import log

_COPIES = 2
"""One that is being sent, and the next."""


class _Pending(Future[Published]):
    """Notes whether anyone has asked how it ended."""

    was_seen = False
    send: Callable[[Upload], Published] | None = None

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
        self._queue: list[tuple[str, Upload, Array, _Pending]] = []
        """The first is being sent."""
        self._unsettled: dict[_Pending, str] = {}
        """Those too, until their callbacks have run."""
        self._copying = 0
        self._spare: list[Array] = []
        self._failed: list[tuple[_Pending, BaseException]] = []
        self._sender: threading.Thread | None = None

    def add(
        self,
        model: str,
        upload: Upload,
        send: Callable[[Upload], Published],
        together: Callable[[Callable[[], None]], None] | None = None,
    ) -> "Future[Published]":
        """Waits while both copies are in use. `together` makes the copy on every rank, or fails on all."""
        with self._changed:
            self._wait(lambda: len(self._queue) + self._copying < _COPIES)
            self._copying += 1
            # Memory that has been written before takes a copy several times as fast.
            memory = self._spare.pop() if self._spare else None
        future = _Pending()
        future.send = send

        def copy() -> None:
            nonlocal memory
            if memory is None or len(memory) < upload.size:
                # The old memory goes first.
                memory = None
                memory = np.empty(upload.size, np.uint8)
            end = 0
            for chunk in upload.chunks:
                np.copyto(memory[end : end + len(chunk)], chunk)
                end += len(chunk)

        try:
            if together:
                together(copy)
                # One rank could not cancel for the others.
                future.set_running_or_notify_cancel()
            else:
                copy()
            assert memory is not None
            with self._changed:
                self._queue.append((model, replace(upload, chunks=[memory[: upload.size]], owners={}), memory, future))
                self._unsettled[future] = model
                if not self._sender:
                    # Not a daemon thread, so a program that just ends still sends its last step.
                    self._sender = threading.Thread(target=self._run, name="weightsync-publisher", daemon=False)
                    self._sender.start()
        finally:
            with self._changed:
                self._copying -= 1
                self._changed.notify_all()
        return future

    def wait(self, model: str | None = None) -> None:
        """For those that are queued now, of one model or of all."""
        with self._changed:
            # A callback does not wait for its own future.
            is_callback = threading.current_thread() is self._sender
            futures = [
                future
                for future, name in self._unsettled.items()
                if model in (None, name) and not (is_callback and future.done())
            ]
            self._wait(lambda: not any(future in self._unsettled for future in futures))

    def close(self) -> None:
        """Lets go of the copies, and raises the first failure that nobody has looked at."""
        atexit.unregister(self.close)
        with self._changed:
            unseen = [error for future, error in self._failed if not future.was_seen]
            self._failed, self._spare = [], []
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
                model, upload, memory, future = self._queue[0]
            is_wanted = future.running() or future.set_running_or_notify_cancel()
            settle = self._attempt(model, upload, future) if is_wanted else None
            future.send = None
            with self._changed:
                self._spare.append(memory)
                del self._queue[0], upload, memory
                self._changed.notify_all()
            try:
                if settle:
                    settle()
            finally:
                with self._changed:
                    del self._unsettled[future]
                    self._changed.notify_all()

    def _attempt(self, model: str, upload: Upload, future: _Pending) -> Callable[[], None]:
        """Returns what settles the future, and so runs its callbacks."""
        assert future.send
        try:
            return partial(future.set_result, future.send(upload))
        except BaseException as error:
            step = upload.query.get("step")
            log.error("Publishing %s%s failed: %s", quote(model), "" if step is None else f" at step {step}", error)
            # Its frames would keep the copy alive for as long as the future.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            with self._changed:
                self._failed = [each for each in self._failed if not each[0].was_seen] + [(future, error)]
            atexit.unregister(self.close)
            atexit.register(self.close)
            return partial(future.set_exception, error)
