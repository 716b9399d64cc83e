import queue
import threading

import pytest
from arrays import bits, nudge, weights

import weightsync


def test_no_daemon_names_the_folder_and_the_remedy(tmp_path):
    with pytest.raises(weightsync.NoDaemonError, match="weightsync run") as caught:
        weightsync.connect(tmp_path, timeout=0)
    assert (caught.value.code, caught.value.retryable) == ("no_daemon", True)
    assert str(tmp_path) in str(caught.value)


def test_waits_for_a_daemon_whose_socket_moves_and_reports_to_the_new_one(new_daemon, free_port):
    daemon = new_daemon("--http", free_port, "--model", "m", folder="long" * 30).launch()
    with weightsync.connect(daemon.folder, timeout=60) as mesh:
        with pytest.raises(weightsync.ForbiddenError, match="does not follow"):
            mesh.follow("other", {})
        sent, got, seen = weights(), {}, []
        mesh.publish("m", sent)
        follower = mesh.follow("m", got, on_version=seen.append)
        assert daemon.is_ready()
        with follower.read():
            nudge(sent, 0)
            mesh.publish("m", sent)
            assert not daemon.is_ready()
        follower.wait_for(2, timeout=30)
        assert daemon.is_ready()

        daemon.process.terminate()
        daemon.process.wait()
        with follower.read() as version:
            assert version.seq == 2
        daemon.launch()
        nudge(sent, 1)
        follower.wait_for(mesh.publish("m", sent), timeout=30)
        assert (bits(got), [version.seq for version in seen]) == (bits(sent), [1, 2, 3])
        assert daemon.is_ready()
        daemon.process.terminate()
        daemon.process.wait()


def test_followers_catch_up_after_their_daemon_is_killed(new_daemon):
    first = new_daemon().start()
    second = new_daemon("--join", first.cli("invite")["ticket"]).start()
    with weightsync.connect(first.folder) as trainer, weightsync.connect(second.folder) as mesh:
        sent, got, engine, loaded = weights(), {}, {}, queue.Queue()
        follower = mesh.follow("m", got)

        def serve():
            for version, changed in mesh.updates("m", framework="numpy"):
                engine.update(changed)
                loaded.put(version)

        def publish_and_compare(meanwhile=lambda: None):
            nudge(sent, int(sent["count"]))
            version = trainer.publish("m", sent)
            meanwhile()
            follower.wait_for(version, timeout=60)
            while loaded.get(timeout=60) != version:
                pass
            assert bits(got) == bits(engine) == bits(sent)

        server = threading.Thread(target=serve)
        server.start()
        publish_and_compare()
        second.kill()
        nudge(sent, 100)
        trainer.publish("m", sent)
        publish_and_compare(meanwhile=second.launch)
        publish_and_compare()
        assert follower.error is None
        second.kill()
        with pytest.raises(weightsync.WaitTimeoutError, match="still holds version 4"):
            follower.wait_for(5, timeout=0.1)
    server.join(30)
    assert not server.is_alive()


def test_a_publish_that_loses_its_daemon_says_that_it_was_reached(new_daemon):
    daemon = new_daemon().start()
    with weightsync.connect(daemon.folder) as mesh:
        first = daemon.process
        mesh.follow("m", {}, on_version=lambda _: first.kill())
        with pytest.raises(weightsync.NoDaemonError) as caught:
            mesh.publish("m", weights(), wait=True)
        assert caught.value.details == {"reached": True}
        # A dying process can still be connected to, after it has dropped the connections that it had.
        first.wait()
        daemon.launch()
        with pytest.raises(weightsync.HeadMovedError):
            mesh.publish("m", weights(), expect=0)


def test_the_next_publish_tells_of_a_version_that_lost_a_fork(new_daemon):
    first = new_daemon().start()
    second = new_daemon("--join", first.cli("invite", "--role", "writer")["ticket"]).start()
    sent = weights()

    def step(mesh, index):
        nudge(sent, index)
        return mesh.publish("m", sent)

    with weightsync.connect(first.folder) as winner, weightsync.connect(second.folder) as loser:
        made = step(winner, 0)
        follower = loser.follow("m", {})
        follower.wait_for(made, timeout=30)
        first.kill()
        lost = step(loser, 1)
        second.kill()
        first.start()
        step(winner, 2)
        won = step(winner, 3)
        second.flags = ("--join", first.cli("invite", "--role", "writer")["ticket"])
        second.start()
        follower.wait_for(won, timeout=30)
        with pytest.warns(weightsync.WeightSyncWarning, match="version 2 lost a fork"):
            assert step(loser, 4).superseded == [lost]
        assert step(loser, 5).superseded == []
