"""The lock between a follower's readers and its one writer."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._errors import WaitTimeoutError


class ReadWriteLock:
    """Prefers the writer, which steps back now and then, so that one stuck reader does not stop the others.

    A thread that is reading may read again, even while the writer waits.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._changed = threading.Condition()
        self._readers: Counter[int] = Counter()
        self._barred = False
        self._waiting: set[int] = set()
        self._admitted: set[int] = set()

    def is_reading(self) -> bool:
        return threading.get_ident() in self._readers

    def wake(self) -> None:
        """Makes a waiting writer run its check."""
        with self._changed:
            self._changed.notify_all()

    @contextmanager
    def read(self, timeout: float | None) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            if self._barred and thread not in self._readers:
                self._await_turn(thread, timeout)
            self._readers[thread] += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers[thread] -= 1
                if not self._readers[thread]:
                    del self._readers[thread]
                    self._changed.notify_all()

    def _await_turn(self, thread: int, timeout: float | None) -> None:
        self._waiting.add(thread)
        try:
            if not self._changed.wait_for(lambda: not self._barred or thread in self._admitted, timeout):
                raise WaitTimeoutError("An update was still waiting for other readers, or being written.")
        finally:
            self._waiting.discard(thread)
            self._admitted.discard(thread)

    def bar(self, timeout: float) -> bool:
        """For a writer that has others to agree with: keeps readers out until `unbar`, and says if none is left."""
        with self._changed:
            self._barred = True
            return self._changed.wait_for(lambda: not self._readers and not self._admitted, timeout)

    def admit(self) -> None:
        """Lets in those who wait now, and no others."""
        with self._changed:
            self._admitted |= self._waiting
            self._changed.notify_all()

    def unbar(self) -> None:
        with self._changed:
            self._barred = False
            self._changed.notify_all()

    @contextmanager
    def write(self, check: Callable[[], None]) -> Iterator[None]:
        """`check` ends the wait by raising."""

        def is_free() -> bool:
            check()
            return not self._readers

        try:
            with self._changed:
                self._barred = True
                while not self._changed.wait_for(is_free, self._patience):
                    self.unbar()
                    self._changed.wait_for(is_free, self._patience)
                    self._barred = True
            yield
        finally:
            self.unbar()
