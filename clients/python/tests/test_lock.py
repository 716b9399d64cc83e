import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from weightsync import WaitTimeoutError
from weightsync._follow.lock import ReadWriteLock


def enter(context):
    with context:
        return True


def test_a_waiting_writer_bars_new_readers_but_not_a_nested_read():
    lock, waiting = ReadWriteLock(patience=60), threading.Event()
    with ThreadPoolExecutor() as pool:
        with lock.read(None):
            writer = pool.submit(enter, lock.write(waiting.set))
            assert waiting.wait(30)
            with pytest.raises(WaitTimeoutError):
                pool.submit(enter, lock.read(0)).result()
            assert enter(lock.read(0))
            assert not writer.done()
        assert writer.result(30)


def test_a_stuck_reader_does_not_stop_the_others():
    lock, waiting = ReadWriteLock(patience=0.05), threading.Event()
    with ThreadPoolExecutor() as pool:
        with lock.read(None):
            writer = pool.submit(enter, lock.write(waiting.set))
            assert waiting.wait(30)
            assert pool.submit(enter, lock.read(30)).result()
            assert not writer.done()
        assert writer.result(30)
