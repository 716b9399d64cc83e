"""The lock between a follower's readers and its one writer."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ._errors import WaitTimeoutError


class ReadWriteLock:
    """Prefers the writer, which steps back now and then, so that one stuck reader does not stop the others.

    A thread that is reading may read again, even while the writer waits.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._changed = threading.Condition()
        self._readers: Counter[int] = Counter()
        self._barred = False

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
            if not self._changed.wait_for(lambda: not self._barred or thread in self._readers, timeout):
                raise WaitTimeoutError("An update was still waiting for other readers, or being written.")
            self._readers[thread] += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers[thread] -= 1
                if not self._readers[thread]:
                    del self._readers[thread]
                    self._changed.notify_all()

    @contextmanager
    def write(self, check: Callable[[], None]) -> Iterator[None]:
        """`check` ends the wait by raising."""

        def is_free() -> bool:
            check()
            return not self._readers

        try:
            with self._changed:
                while True:
                    self._barred = True
                    if self._changed.wait_for(is_free, self._patience):
                        break
                    self._barred = False
                    self._changed.notify_all()
                    self._changed.wait_for(is_free, self._patience)
            yield
        finally:
            with self._changed:
                self._barred = False
                self._changed.notify_all()
