import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import weightsync


def weights(value):
    return {"w": np.full(4, value, np.float32)}


def test_a_resumed_run_abandons_versions_and_a_rollback_brings_them_back(mesh, remote, name):
    versions = [mesh.publish(name, weights(step), step=step) for step in range(4)]
    resumed = mesh.async_publish(name, weights(9), step=2, resumes=versions[1], max_lag=0).result()
    assert (resumed.seq, resumed.resumes, versions[3].resumes) == (5, versions[1], None)
    assert [remote.staleness(name, each) for each in [*versions, resumed]] == [2, 1, None, None, 0]
    assert mesh.staleness(name, weightsync.VersionRef(4, "ab" * 32)) is None
    with pytest.raises(weightsync.BadArgumentError, match="must be a full id"):
        mesh.staleness(name, weightsync.VersionRef(4, "stable"))

    assert mesh.pin(name, 3, "a/b") == versions[2]
    back = mesh.rollback(name, "a/b", expect=resumed, wait=True)
    assert (back.kind, back.restores, back.step, len(back.acks)) == ("rollback", versions[2], 2, 1)
    assert [mesh.staleness(name, each) for each in (1, "a/b", 4, resumed, back.id)] == [2, 0, None, None, 0]
    mesh.unpin(name, "a/b")
    assert [each.pins for each in mesh.log(name)] == [[]] * 6
    with pytest.raises(weightsync.NotFoundError, match="to resume from"):
        mesh.publish(name, weights(1), resumes=7)
    assert mesh.publish(name, weights(1), resumes=0).resumes.seq == 0
    assert mesh.staleness(name, 1) is None


def test_a_reader_holds_the_trainer_and_the_trainer_a_reader(mesh, remote, name):
    mesh.publish(name, weights(1), wait=True)
    own = weights(0)
    follower = remote.follow(name, own)
    seen = []

    def read():
        with follower.read(max_lag=1) as version:
            seen.append((version.seq, own["w"][0]))

    with follower.read(max_lag=0):
        assert [ack["version"]["seq"] for ack in mesh.publish(name, weights(2), max_lag=1).acks] == [1]
        with pytest.raises(weightsync.WaitTimeoutError, match="within 1 of it") as late:
            mesh.publish(name, weights(3), max_lag=1, timeout=0.5)
        assert [each["seq"] for each in late.value.details["laggards"]] == [1]
        with remote.subscribe(name) as updates:
            while (pending := updates.poll(30)).version.seq < 3:
                updates.ack(pending)
        assert follower.lag == 2
        with pytest.raises(weightsync.BadArgumentError, match="outside them"), follower.read(max_lag=1):
            pass
        reader = threading.Thread(target=read)
        reader.start()
        held = mesh.async_publish(name, weights(4), max_lag=0)
    assert held.result().acks[0]["version"]["seq"] == 4
    reader.join()
    assert seen[0][0] == seen[0][1] > 1
    assert follower.lag == 0

    mesh.publish(name, {"other": np.zeros(1)}, new_layout=True)
    with pytest.raises(weightsync.LayoutMismatchError):
        follower.wait_for(5, timeout=30)
    with pytest.raises(weightsync.LayoutMismatchError), follower.read(max_lag=0):
        pass
    for bad in (-1, 1.5, 1025):
        with pytest.raises(weightsync.BadArgumentError, match="max_lag"):
            mesh.async_publish(name, weights(1), max_lag=bad)


def test_a_follower_keeps_the_lag_that_it_last_heard_while_its_daemon_is_away(new_daemon):
    daemon, gate = new_daemon().start(), threading.Semaphore()
    with weightsync.connect(daemon.folder) as mesh:
        mesh.publish("m", weights(1))
        follower = mesh.follow("m", weights(0), on_version=lambda _: gate.acquire(timeout=30))
        mesh.publish("m", weights(2))
        with follower.read(max_lag=0) as version:
            assert version.seq == 2
        mesh.publish("m", weights(3))
        assert follower.lag == 1
        daemon.kill()
        assert follower.lag == 1
        with pytest.raises(weightsync.WaitTimeoutError, match="Its lag is 1"), follower.read(0.01, max_lag=0):
            pass
        gate.release(2)
        daemon.launch()
        with follower.read(60, max_lag=0) as version:
            assert version.seq == 3
    with pytest.raises(weightsync.StoppedError), follower.read(max_lag=5):
        pass


def publish_and_close(mesh, value):
    with mesh:
        return mesh.publish("-m", weights(value), files={"notes.txt": b"kept"})


def test_a_private_mesh_is_pickled_into_a_spawned_process_exports_and_revokes(owner, mesh, tmp_path):
    ticket = mesh.invite("writer")
    with weightsync.start(join=ticket, model="-m") as private:
        assert ticket.encode() not in (pickled := pickle.dumps(private))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            first = pool.submit(publish_and_close, private, 1).result()
        private.publish("-m", weights(2), wait_for=[mesh.status()["peer"]])

        assert pickle.loads(pickled).export("-m", tmp_path / "first", at=first) == first
        assert (tmp_path / "first/notes.txt").read_bytes() == b"kept"
        assert (tmp_path / "first/model.safetensors").read_bytes().endswith(weights(1)["w"].tobytes())
        with pytest.raises(weightsync.NotFoundError, match="no version 9"):
            mesh.export("-m", tmp_path / "none.safetensors", at=9)

        with pytest.raises(weightsync.ForbiddenError):
            private.revoke(ticket)
        cutoffs = mesh.revoke(ticket)
        assert [each["kept"]["seq"] for each in cutoffs if each["model"] == "-m"] == [2]
    with pytest.raises(weightsync.StoppedError):
        pickle.dumps(private)
