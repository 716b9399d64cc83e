import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import weightsync


def weights(step):
    weight = np.arange(4096, dtype=np.float32).reshape(64, 64)
    weight[1, 2] = step
    return {"weight": weight, "tied": weight, "bias": np.full(2, step, np.float32), "fixed": np.ones(3, np.float32)}


def until(find):
    deadline = time.monotonic() + 30
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def problem(mesh, name):
    return (mesh.status()["models"][name]["problem"] or {}).get("message", "")


@pytest.fixture(scope="module")
def fleet():
    with weightsync.start() as trainer:
        settings = {"name": "gpu-1", "channel": "stable", "min_clients": 1}
        with weightsync.start(join=trainer.invite(), **settings) as server:
            yield trainer, server


def test_a_follower_goes_with_its_channel_through_a_hold_and_a_deletion(fleet, name):
    trainer, server = fleet
    held = {}
    follower = server.follow(name, held)
    versions = [trainer.publish(name, weights(step)) for step in (1, 2, 3)]
    for version in (versions[2], versions[0], versions[1]):
        promoted = trainer.promote(name, "stable", at=version, wait_for="gpu-1", timeout=30)
        assert (follower.wait_for(promoted, 30), held["bias"][0]) == (version, version.seq)
    assert promoted.previous == versions[0]
    assert [each.version.seq for each in trainer.channels(name)["stable"].promotions] == [2, 1, 3]

    assert server.hold(name) == versions[1]
    with pytest.raises(weightsync.WaitTimeoutError) as caught:
        trainer.promote(name, "stable", at=1, wait_for=["gpu-1"], timeout=0.2)
    assert caught.value.details["laggards"][0]["name"] == "gpu-1"
    assert (server.resume(name), server.resume(name)) == (True, False)
    until(lambda: follower.version == versions[0])
    trainer.clear_channel(name, "stable")
    assert trainer.channels(name)["stable"].version is None

    assert trainer.delete(name).last == versions[2]
    until(lambda: isinstance(follower.error, weightsync.NotFoundError))
    with follower.read() as version:
        assert version == versions[0]
    anew = trainer.publish(name, {"other": np.full(2, 7.0)})
    trainer.promote(name, "stable", wait_for="gpu-1", timeout=30)
    assert (follower.wait_for(anew, 30), list(held), follower.error) == (anew, ["other"], None)
    follower.close()
    until(lambda: not server.status()["models"][name]["ready"])


def test_a_version_that_does_not_fit_reaches_the_publisher_and_going_back_mends_it(fleet, name):
    trainer, server = fleet
    with server.follow(name, weights(0)) as follower:
        good = trainer.publish(name, weights(1))
        trainer.promote(name, "stable", wait_for="gpu-1", timeout=30)
        trainer.publish(name, {"other": np.ones(2)}, new_layout=True)
        with pytest.raises(weightsync.NotServingError, match=r"gpu-1.*These weights do not fit"):
            trainer.promote(name, "stable", wait=True, timeout=60)
        back = trainer.promote(name, "stable", at=good, wait_for="gpu-1", timeout=30)
        assert follower.wait_for(back, 30) == good
        until(lambda: follower.error is None and server.status()["models"][name]["ready"])


def test_on_version_that_raises_is_not_acked_and_is_tried_again(mesh, name):
    faults = [RuntimeError("the cache is stuck")]

    def on_version(version):
        if faults:
            raise faults[0]

    follower = mesh.follow(name, {}, on_version=on_version)
    version = mesh.publish(name, weights(1))
    with pytest.raises(weightsync.NotServingError, match="RuntimeError: the cache is stuck"):
        follower.wait_for(version, 30)
    assert "the cache is stuck" in problem(mesh, name)
    assert follower.error and not mesh.status()["models"][name]["ready"]
    faults.clear()
    until(lambda: mesh.status()["models"][name]["ready"])
    assert (follower.wait_for(version, 30), follower.error, problem(mesh, name)) == (version, None, "")


def test_a_wait_ends_with_a_failure_only_once_the_daemon_knows_of_it(mesh, name, monkeypatch):
    failing, may_tell = threading.Event(), threading.Event()
    with mesh.follow(name, {}, on_version=lambda _: 1 / 0) as follower:
        fail = follower._fail

        def slowly(*args, **options):
            failing.set()
            may_tell.wait(30)
            fail(*args, **options)

        monkeypatch.setattr(follower, "_fail", slowly)
        version = mesh.publish(name, weights(1))
        assert failing.wait(30)
        with pytest.raises(weightsync.WaitTimeoutError):
            follower.wait_for(version, 0)
        may_tell.set()
        with pytest.raises(weightsync.NotServingError):
            follower.wait_for(version, 30)
        assert "ZeroDivisionError" in problem(mesh, name)


def test_a_subscription_is_polled_and_then_acked_or_failed(mesh, name):
    with mesh.subscribe(name, framework="numpy", sparse=True) as updates:
        assert updates.poll() is None
        first = mesh.publish(name, weights(1))
        pending = updates.poll(30)
        assert (pending.version, pending.complete, updates.poll()) == (first, True, pending)
        assert not mesh.status()["models"][name]["ready"]
        updates.ack(pending)
        assert mesh.status()["models"][name]["ready"]
        with pytest.raises(weightsync.BadArgumentError):
            updates.ack(pending)

        second = mesh.publish(name, weights(2))
        pending = updates.poll(30)
        patch = pending.changed["weight"]
        assert (set(pending.changed), pending.changed["tied"] is patch) == ({"weight", "tied", "bias"}, True)
        assert (patch.indices.tolist(), patch.values.tolist(), patch.shape) == ([66], [2], (64, 64))
        updates.fail(pending, MemoryError("no room"))
        assert "MemoryError: no room" in problem(mesh, name)
        pending = updates.poll(30)
        assert (pending.version, pending.complete) == (second, True)
        updates.ack(pending)
        assert problem(mesh, name) == ""
    with pytest.raises(weightsync.StoppedError):
        updates.poll()


def test_sparse_updates_are_the_callers_to_keep(mesh, name):
    updates = mesh.updates(name, framework="numpy", sparse=True)
    seen = []
    for step in (1, 2, 3):
        mesh.publish(name, weights(step))
        seen.append(next(updates)[1]["weight"])
    assert [seen[0][1, 2], *(patch.values[0] for patch in seen[1:])] == [1, 2, 3]


def test_a_private_daemon_ends_with_a_process_that_is_killed():
    code = "import sys, weightsync; m = weightsync.start(); print(m.dir, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        folder = Path(child.stdout.readline().decode().strip())
        assert weightsync.connect(folder).status()["role"] == "writer"
        child.send_signal(signal.SIGKILL)
    until(lambda: not folder.exists())


def test_start_says_why_it_could_not():
    with pytest.raises(weightsync.NoDaemonError, match="/no/such/program"):
        weightsync.start(command="/no/such/program")
    with pytest.raises(weightsync.BadArgumentError, match="max-memry"):
        weightsync.start(max_memry="1GiB")
    with pytest.raises(weightsync.BadArgumentError, match="--max-memory"):
        weightsync.start(max_memory="much")


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can become another user.")
def test_another_user_follows_through_the_readers_folder(name):
    with tempfile.TemporaryDirectory() as shared, weightsync.start(readers=f"{shared}/r") as mesh:
        os.chmod(shared, 0o755)
        os.chown(f"{shared}/r", -1, 65534)
        mesh.publish(name, weights(4))
        code = """if True:
            import os, sys, weightsync
            readers, data, name = sys.argv[1:]
            os.setgroups([]), os.setgid(65534), os.setuid(65534)
            held, mesh = {}, weightsync.connect(readers)
            mesh.follow(name, held)
            print(held["bias"][0], mesh.status()["ready"])
            for attempt in (mesh.invite, lambda: mesh.delete(name), lambda: weightsync.connect(data)):
                try:
                    attempt()
                except weightsync.ForbiddenError:
                    print("refused")
        """
        said = subprocess.check_output(
            [sys.executable, "-c", code, f"{shared}/r", mesh.dir, name], text=True, timeout=60
        )
        assert said.split() == ["4.0", "True", "refused", "refused", "refused"]
