import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import bits, blank, nudge, weights

import weightsync
from weightsync._tensors.numpy import NumpySlot


def test_follows_in_place_from_before_the_first_version(mesh, name):
    sent, got, seen = weights(), blank(weights()), []
    arrays = dict(got)
    follower = mesh.follow(name, got, on_version=seen.append)
    assert follower.version is None
    with pytest.raises(TimeoutError, match="no version"), follower.read(timeout=0):
        pass
    published = []
    for step in range(4):
        nudge(sent, step)
        published.append(mesh.publish(name, sent, step=step, wait=True))
        with follower.read() as version:
            assert (version, version.step) == (published[-1], step)
            assert bits(arrays) == bits(sent)
    assert seen == published
    assert follower.wait_for(published[0], timeout=30) == follower.wait_for(2, timeout=30) == published[-1]
    with pytest.raises(weightsync.WaitTimeoutError):
        follower.wait_for(weightsync.VersionRef(1, "f" * 64), timeout=0.05)


def test_readers_never_see_half_a_version(mesh, name):
    got = {}
    mesh.publish(name, {str(index): np.full(20_000, 1) for index in range(20)})
    follower = mesh.follow(name, got)

    def read():
        while True:
            with follower.read(timeout=30) as version:
                assert all((array == version.seq).all() for array in got.values())
            if version.seq == 8:
                return

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        for seq in range(2, 9):
            mesh.publish(name, {key: np.full(20_000, seq) for key in got}, wait=True)
        for reader in readers:
            reader.result()


def test_wait_counts_a_node_only_once_its_client_holds_the_version(mesh, remote, name):
    sent, got = weights(), {}
    follower = remote.follow(name, got)
    follower.wait_for(mesh.publish(name, sent), timeout=30)
    with follower.read():
        nudge(sent, 0)
        with pytest.raises(weightsync.WaitTimeoutError) as caught:
            mesh.publish(name, sent, wait=True, timeout=1)
        assert [laggard["peer"] for laggard in caught.value.details["laggards"]] == [remote.status()["peer"]]
        with follower.read() as again:
            assert again.seq == 1
        assert bits(got) == bits(weights())
        with pytest.raises(weightsync.BadArgumentError, match="outside"):
            follower.wait_for(2)
        for step in (1, 2):
            nudge(sent, step)
            mesh.publish(name, sent)
    nudge(sent, 3)
    assert [ack["applied"] for ack in mesh.publish(name, sent, wait=True, timeout=30).acks] == [True]
    assert bits(got) == bits(sent)


def test_a_closed_follower_keeps_its_version_and_holds_no_one_up(mesh, name):
    got = {}
    mesh.publish(name, weights())
    follower = mesh.follow(name, got)
    with follower.read():
        mesh.publish(name, weights(1))
        follower.close()
    mesh.publish(name, weights(2), wait=True, timeout=30)
    with follower.read() as version:
        assert (version.seq, bits(got)) == (1, bits(weights()))
    with pytest.raises(weightsync.StoppedError):
        follower.wait_for(2)
    assert "weightsync-follower" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("odd", "code", "text"),
    [
        ({"count": np.zeros(2, np.int64)}, "shape_mismatch", r"'count' has shape \[2\], not \[\]"),
        ({"count": np.array(0.0)}, "layout_mismatch", "'count' is F64"),
        ({"extra": np.zeros(1)}, "layout_mismatch", "unexpected 'extra'"),
        ({"count": np.broadcast_to(np.int64(0), ())}, "bad_tensor", "in place"),
    ],
)
@pytest.mark.parametrize("call", ["follow", "load"])
def test_weights_that_do_not_fit_are_left_alone(mesh, name, call, odd, code, text):
    mesh.publish(name, weights())
    got = blank(weights()) | odd
    with pytest.raises(weightsync.WeightSyncError, match=text) as caught:
        getattr(mesh, call)(name, got)
    assert caught.value.code == code
    assert not got["w"].any()
    mesh.publish(name, weights(1), wait=True, timeout=30)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_follow_by_itself_and_leaves_its_parent_attached(owner, mesh, name):
    got = blank(weights())
    mesh.publish(name, weights())
    follower, updates = mesh.follow(name, got), mesh.subscribe(name)
    if not (child := os.fork()):
        try:
            for call in (follower.read().__enter__, updates.poll):
                with pytest.raises(weightsync.StoppedError, match=r"fork.*connect"):
                    call()
            follower.close()
            with weightsync.connect(owner.folder) as own:
                own.follow(name, got).wait_for(own.publish(name, weights(1)), timeout=30)
            os._exit(int(bits(got) != bits(weights(1))))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert follower.wait_for(2, timeout=30) and bits(got) == bits(weights(1))


def test_partial_takes_the_names_in_common_and_needs_one(mesh, name):
    mesh.publish(name, weights())
    got = {"b": np.zeros(300, np.float32), "mine": np.ones(2)}
    with pytest.warns(weightsync.WeightSyncWarning):
        loaded = mesh.load(name, got, partial=True)
    assert loaded.unwritten == ["mine"] and "w" in loaded.unused
    assert bits(got) == bits({"b": weights()["b"], "mine": np.ones(2)})
    with pytest.raises(weightsync.LayoutMismatchError, match="missing 'w'"):
        mesh.load(name, {"module.b": got["b"]}, partial=True)


def test_a_new_layout_is_refused_whole_and_the_next_version_is_taken(mesh, name):
    got, adopted = blank(weights()), {}
    mesh.publish(name, weights())
    follower, adopter = mesh.follow(name, got), mesh.follow(name, adopted)
    wider = {"w": weights(1)["w"], "other": np.ones(3)}
    mesh.publish(name, wider, new_layout=True)
    with pytest.raises(weightsync.LayoutMismatchError):
        follower.wait_for(2, timeout=30)
    with follower.read() as version:
        assert (version.seq, bits(got), follower.error.code) == (1, bits(weights()), "layout_mismatch")
    adopter.wait_for(2, timeout=30)
    assert bits(adopted) == bits(wider)
    follower.wait_for(mesh.publish(name, weights(2), new_layout=True), timeout=30)
    assert (bits(got), follower.error) == (bits(weights(2)), None)


@pytest.mark.parametrize("published", ["tied", "copied", "omitted"])
def test_ties_on_either_side(mesh, name, published):
    sent = weights()

    def publish():
        head = {"tied": {"head": sent["w"]}, "copied": {"head": sent["w"].copy()}, "omitted": {}}[published]
        return mesh.publish(name, head | sent, wait=True, timeout=30)

    assert (publish().model_bytes == 241208) == (published != "copied")
    tied, untied = blank(sent), blank(sent | {"head": sent["w"]})
    tied["head"] = tied["w"]
    mesh.follow(name, tied)
    mesh.follow(name, untied, partial=published == "omitted")
    nudge(sent, 0)
    publish()
    assert bits(tied) == bits(sent | {"head": sent["w"]})
    assert untied["head"].tobytes() == (bytes(240000) if published == "omitted" else sent["w"].tobytes())


def test_tensors_that_are_tied_only_here_must_stay_equal(mesh, name):
    sent = {"a": np.ones(100), "b": np.ones(100)}
    shared = np.zeros(100)
    mesh.publish(name, sent)
    follower = mesh.follow(name, {"a": shared, "b": shared})
    sent["b"][3] = 2
    with pytest.raises(weightsync.LayoutMismatchError, match="tied here"):
        follower.wait_for(mesh.publish(name, sent), timeout=30)
    assert (shared == 1).all()


def test_a_write_that_fails_halfway_is_never_read(mesh, name, monkeypatch):
    sent, got = weights(), blank(weights())
    mesh.publish(name, sent)
    follower = mesh.follow(name, got)
    write = NumpySlot.write
    with monkeypatch.context() as patch:
        patch.setattr(NumpySlot, "write", lambda slot, changes: write(slot, changes) if slot.shape else 1 / 0)
        nudge(sent, 0)
        with pytest.raises(weightsync.WeightSyncError, match="ZeroDivisionError"):
            follower.wait_for(mesh.publish(name, sent), timeout=30)
        with pytest.raises(weightsync.WeightSyncError, match="ZeroDivisionError"), follower.read():
            pass
    nudge(sent, 1)
    follower.wait_for(mesh.publish(name, sent), timeout=30)
    assert bits(got) == bits(sent)


def test_a_callback_may_read_and_fail(mesh, name, caplog):
    seen = []

    def on_version(version):
        with follower.read() as held:
            seen.append(held == version)
        raise RuntimeError("from the callback")

    follower = mesh.follow(name, {}, on_version=on_version)
    for seed in range(2):
        with pytest.raises(weightsync.NotServingError, match="from the callback"):
            follower.wait_for(mesh.publish(name, weights(seed)), 30)
    assert set(seen) == {True} and follower.version.seq == 2
    assert "from the callback" in caplog.text


def test_updates_gives_changed_tensors_whole_and_reports_after_the_loop_body(mesh, name):
    sent = weights()
    sent = {"head": sent["w"]} | sent
    mesh.publish(name, sent)
    updates = mesh.updates(name, framework="numpy")
    version, changed = next(updates)
    assert (version.seq, list(changed), bits(changed)) == (1, list(sent), bits(sent))
    assert changed["head"] is changed["w"]
    assert not mesh.status()["models"][name]["ready"]
    for step in range(2):
        nudge(sent, step)
        mesh.publish(name, sent)
    version, changed = next(updates)
    assert (version.seq, bits(changed)) == (3, bits({key: sent[key] for key in ("head", "w", "count")}))
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(lambda: [(version.seq, list(changed)) for version, changed in updates])
        try:
            sent["b"][0] = 5
            mesh.publish(name, sent, wait=True, timeout=30)
        finally:
            mesh.close()
        assert rest.result() == [(4, ["b"])]


def test_a_value_past_the_range_of_an_array_is_refused(mesh, name):
    mesh.publish(name, {"w": np.array([1, 1e5], np.float32)}, dtype="bf16")
    got = {"w": np.zeros(2, np.float16)}
    with pytest.raises(weightsync.WeightSyncError, match="cannot hold"):
        mesh.load(name, got)
    assert not got["w"].any()
