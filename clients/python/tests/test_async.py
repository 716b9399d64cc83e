import logging
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from arrays import bits, nudge, weights

import weightsync


def at(mesh, name, version):
    got = {}
    mesh.load(name, got, at=version)
    return bits(got)


class Stuck:
    """A follower that acks nothing until it is let go, and so keeps a waiting publish in flight."""

    def __init__(self, mesh, remote, name):
        self.free = threading.Event()
        self.reached = threading.Event()
        first = mesh.publish(name, weights())
        remote.follow(name, {}, on_version=self.hold).wait_for(first, timeout=30)

    def hold(self, version):
        if version.seq > 1:
            self.reached.set()
            self.free.wait(60)


def test_each_version_is_what_the_weights_were_at_its_call_and_they_keep_their_order(mesh, name):
    arrays, expected, futures = weights(), [], []
    for step in range(8):
        nudge(arrays, step)
        expected.append(bits(arrays))
        futures.append(mesh.async_publish(name, arrays, step=step))
    nudge(arrays, 99)
    assert mesh.publish(name, arrays).seq == 9
    assert all(isinstance(future, Future) and future.done() for future in futures)
    assert [(future.result().seq, future.result().step) for future in futures] == [(n + 1, n) for n in range(8)]
    assert [at(mesh, name, future.result()) for future in futures] == expected


def test_a_third_call_waits_for_the_first_and_a_cancelled_one_is_skipped(mesh, remote, name):
    stuck = Stuck(mesh, remote, name)
    first = mesh.async_publish(name, weights(1), wait_for=1)
    second = mesh.async_publish(name, weights(2))
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(mesh.async_publish, name, weights(3))
        assert stuck.reached.wait(30)
        assert mesh.status()["models"][name]["seq"] == 2
        assert not calling.done() and not first.cancel() and second.cancel()
        stuck.free.set()
        third = calling.result(30).result(30)
    assert (third.seq, third.parent) == (3, first.result().id)
    assert at(mesh, name, third) == bits(weights(3))


def test_a_failure_is_on_the_future_and_in_the_log_and_later_versions_go_on(mesh, name, caplog):
    mesh.publish(name, weights())
    bad = weights(1)
    bad["b"][0] = np.nan
    with caplog.at_level(logging.ERROR, "weightsync"):
        failed, later = mesh.async_publish(name, bad, step=7), mesh.async_publish(name, weights(2))
        assert later.result(30).seq == 2
    assert "at step 7" in caplog.text and "NaN" in caplog.text
    assert isinstance(failed.exception(), weightsync.NonFiniteError)
    mesh.close()


def test_close_sends_what_is_queued_and_raises_once_what_nobody_looked_at(owner, mesh, name):
    other = weightsync.connect(owner.folder)
    other.async_publish(name, weights(), expect=5)
    last = other.async_publish(name, weights(1))
    with pytest.raises(weightsync.HeadMovedError):
        other.close()
    other.close()
    assert last.result(0).seq == 1
    with pytest.raises(weightsync.StoppedError):
        other.async_publish(name, weights())


def test_a_wrong_call_fails_at_once_and_takes_no_place(mesh, name):
    for _ in range(3):
        with pytest.raises(TypeError, match="setp"):
            mesh.async_publish(name, weights(), setp=1)
        with pytest.raises(weightsync.BadTensorError):
            mesh.async_publish(name, {"w": "text"})
    assert mesh.async_publish(name, weights()).result(30).seq == 1


def test_a_new_layout_may_be_followed_at_once_by_a_step_in_it(mesh, name):
    mesh.async_publish(name, weights())
    mesh.async_publish(name, weights(1))
    mesh.async_publish(name, {"other": np.zeros(1 << 20)}, new_layout=True)
    last = mesh.async_publish(name, {"other": np.ones(1 << 20)}).result(30)
    assert (last.seq, last.changed_elements) == (4, 1 << 20)


def test_a_callback_may_publish_and_what_it_looks_at_counts_as_seen(mesh, remote, name):
    stuck = Stuck(mesh, remote, name)
    seen = []
    future = mesh.async_publish(name, weights(1), wait_for=1)
    future.add_done_callback(lambda done: seen.append(mesh.publish(name, weights(2), expect=done.result()).seq))
    stuck.free.set()
    mesh.close()
    assert seen == [3]


def test_the_trainer_goes_on_while_its_daemon_restarts(new_daemon):
    daemon = new_daemon().start()
    with weightsync.connect(daemon.folder, timeout=60) as mesh:
        large = {"w": np.zeros(1 << 20, np.float32)}
        for _ in range(2):
            mesh.async_publish("m", large).result(30)
        daemon.kill()
        future = mesh.async_publish("m", {"w": large["w"] + 1})
        assert not future.done()
        daemon.launch()
        assert future.result(60).seq == 3


def test_a_program_that_just_ends_sends_its_last_step_and_shows_a_failure(owner, mesh, name):
    script = f"""
import numpy as np, weightsync
mesh = weightsync.connect({str(owner.folder)!r})
mesh.async_publish({name!r}, {{"w": np.zeros(3)}})
mesh.async_publish({name!r}, {{"w": np.ones(3)}}, expect=9)
mesh.async_publish({name!r}, {{"w": np.ones(1 << 20)}}, new_layout=True, step=5)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "HeadMovedError" in ended.stderr
    assert mesh.load(name, {}).step == 5
