"""What a step costs in bytes, and what happens when either end is not at the version that it should be."""

import contextlib
import gc
import http.server
import json
import logging
import socketserver
import threading
import weakref

import numpy as np
import pytest
from arrays import bits, blank
from test_async import Stuck
from traffic import counted

import weightsync

SIZE = 5 << 20


def large(seed=0):
    """Its sizes fall across spans."""
    random = np.random.default_rng(seed)
    sizes = {"a": 700_001, "b": 7, "c": SIZE // 4 - 700_008}
    return {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}


def step(arrays, at=0):
    for array in arrays.values():
        array[at::997] += 1
    return arrays


def held(mesh, name, **options):
    got = {}
    mesh.load(name, got, **options)
    return bits(got)


SENDERS = {
    "dict": lambda mesh, name, arrays, **options: mesh.publish(name, arrays, **options),
    "pairs": lambda mesh, name, arrays, **options: mesh.publish(name, reversed(arrays.items()), **options),
    "async": lambda mesh, name, arrays, **options: mesh.async_publish(name, arrays, **options).result(60),
    "async pairs": lambda mesh, name, arrays, **options: mesh.async_publish(name, arrays.items(), **options).result(60),
}


@pytest.mark.parametrize(("how", "dtype"), [*((how, "bf16") for how in SENDERS), ("dict", None)])
def test_a_step_costs_its_change_in_both_directions(mesh, name, how, dtype):
    arrays, got, size = large(), {}, SIZE // 2 if dtype else SIZE
    mesh.follow(name, got)

    def shares():
        with counted() as traffic:
            SENDERS[how](mesh, name, arrays, dtype=dtype, wait=True)
        assert bits(got) == held(mesh, name)
        assert all(np.allclose(got[key], arrays[key], rtol=2**-8 if dtype else 0, atol=0) for key in arrays)
        return sum(traffic.uploads) / size, traffic.downloaded / size

    assert all(1 < share < 1.01 for share in shares())
    step(arrays)
    assert max(shares()) < 0.005
    assert max(shares()) < 0.001
    step(arrays)["c"] += 1
    assert all(0.46 < share < 0.48 for share in shares())


def test_ties_partial_steps_and_what_the_daemon_casts_go_by_patches(mesh, name):
    arrays = large() | {"wide": np.arange(9.0), "scale": np.ones(9, np.float32)}
    arrays["twin"] = arrays["a"]
    for options in ({}, {"partial": True}):
        for at in range(3):
            given = {key: step(arrays, at)[key] for key in (["twin", "wide"] if options else arrays)}
            with counted() as traffic:
                mesh.publish(name, given, dtype="f16", keep_dtype=[] if options else ["c"], **options)
        assert sum(traffic.uploads) < SIZE / 20
        got = held(mesh, name)
        assert all(got[key] == bits({key: given[key].astype("f4" if key == "c" else "f2")})[key] for key in given)


def test_pairs_patch_a_tensor_that_only_the_head_has_tied(mesh, name):
    arrays = large()
    arrays["twin"] = arrays["a"]
    mesh.publish(name, arrays)
    for _ in range(2):
        with counted() as traffic:
            mesh.publish(name, step(arrays).items())
    assert sum(traffic.uploads) < SIZE / 100 and held(mesh, name) == bits(arrays)


def interrupted(arrays):
    yield from list(arrays.items())[:2]
    raise KeyError("mine")


def poison(arrays):
    arrays["c"][5] = np.nan
    return arrays


def damage(mesh, name):
    """The baseline has the next step's values already, so a comparison finds no change."""
    for kept in mesh._publisher.baselines.by_model[name].runs.values():
        values, old, new = kept.memory.view(np.float32), step(large())["a"][0], step(step(large()))["a"][0]
        values[values == old] = new


STALE = {
    "another writer": lambda mesh, name, owner, send: weightsync.connect(owner.folder).publish(name, large(1)),
    "a rollback": lambda mesh, name, owner, send: owner.cli("rollback", name, "1"),
    "a deletion": lambda mesh, name, owner, send: weightsync.connect(owner.folder).delete(name),
    "a restart": lambda mesh, name, owner, send: mesh._publisher.baselines.free(),
    "non_finite": lambda mesh, name, owner, send: send(mesh, name, poison(step(large(), 1))),
    "expect": lambda mesh, name, owner, send: send(mesh, name, step(large(), 1), expect=1),
    "an iterator that fails": lambda mesh, name, owner, send: mesh.publish(name, interrupted(step(large(), 1))),
    "damage": lambda mesh, name, owner, send: damage(mesh, name),
}
RAISES = {
    "non_finite": weightsync.NonFiniteError,
    "expect": weightsync.HeadMovedError,
    "an iterator that fails": KeyError,
}


@pytest.mark.parametrize("how", ["dict", "async pairs"])
@pytest.mark.parametrize("cause", STALE)
def test_a_baseline_that_is_not_the_head_costs_one_whole_upload(owner, mesh, name, how, cause):
    arrays, send = large(), SENDERS[how]
    send(mesh, name, arrays)
    send(mesh, name, step(arrays))
    with pytest.raises(RAISES[cause]) if cause in RAISES else contextlib.nullcontext():
        STALE[cause](mesh, name, owner, send)
    with counted() as traffic:
        versions = [(send(mesh, name, step(arrays)), bits(arrays)) for _ in range(2)]
    assert [size > SIZE for size in traffic.uploads[-2:]] == [True, False] and sum(traffic.uploads) < 1.02 * SIZE
    assert all(held(mesh, name, at=version) == expected for version, expected in versions)


def test_a_step_goes_whole_as_it_was_though_the_baseline_has_moved_on(owner, mesh, remote, name):
    other, arrays, expected = name + "-other", large(), []
    stuck = Stuck(mesh, remote, other)
    mesh.async_publish(name, arrays).result(60)
    mesh.publish(name, step(arrays))
    weightsync.connect(owner.folder).publish(name, large(1))
    # The sender waits in a callback, so that both steps are compared before either is sent.
    free = threading.Event()
    first = mesh.async_publish(other, {"b": np.ones(300, np.float32)}, partial=True, wait_for=1)
    first.add_done_callback(lambda _: free.wait(60))
    stuck.free.set()
    futures = []
    for _ in range(2):
        step(arrays)["c"] += 1
        expected.append(bits(arrays))
        futures.append(mesh.async_publish(name, arrays))
    free.set()
    assert [held(mesh, name, at=future.result(60)) for future in futures] == expected


def test_close_frees_the_baseline_which_holds_none_of_the_callers_tensors(owner, name):
    mesh, arrays = weightsync.connect(owner.folder), large()
    mesh.publish(name, arrays)
    mesh.async_publish(name, step(arrays)).result(60)
    kept = [weakref.ref(each.memory) for each in mesh._publisher.baselines.by_model[name].runs.values()]
    given = weakref.ref(arrays.pop("a"))
    assert given() is None and all(each() is not None for each in kept)
    mesh.close()
    gc.collect()
    assert all(each() is None for each in kept)
    with pytest.raises(weightsync.BadArgumentError, match="'host' or the 'device'"):
        weightsync.connect(owner.folder, baseline="gpu")


@pytest.mark.parametrize(
    ("dtype", "own"), [(None, "f4"), ("bf16", "f4"), ("bf16", "u2"), ("f16", "f4"), (None, "f2"), (None, "f8")]
)
@pytest.mark.parametrize("tensor", ["a", "c"])
def test_one_wrong_bit_is_mended_before_the_ack(mesh, name, caplog, dtype, own, tensor):
    """Whether or not the step touches that tensor."""
    arrays = large()
    got, right = ({key: np.zeros(len(each), own) for key, each in arrays.items()} for _ in range(2))
    mesh.publish(name, arrays, dtype=dtype)
    mesh.follow(name, got)
    got[tensor].view(np.uint8)[5 * got[tensor].itemsize] ^= 1
    for is_mended in (True, False):
        arrays["a"][::997] += 1
        caplog.clear()
        with caplog.at_level(logging.WARNING, "weightsync"), counted() as traffic:
            mesh.publish(name, arrays, dtype=dtype, wait=True, timeout=60)
        seen = bits(got)
        mesh.load(name, right)
        assert seen == bits(right)
        assert (f"'{tensor}' did not hold version" in caplog.text) == is_mended
        assert traffic.downloaded < SIZE * (0.6 if is_mended else 0.005)


def test_tensors_that_cannot_hold_a_version_are_never_acked_or_read(mesh, name):
    memory = np.zeros(150)
    follower = mesh.follow(name, {"a": memory[:100], "b": memory[50:]})
    with pytest.raises(weightsync.WeightSyncError, match="overlap") as caught:
        follower.wait_for(mesh.publish(name, {"a": np.ones(100), "b": np.arange(100.0)}), 30)
    assert (caught.value.code, follower.version) == ("checksum_mismatch", None)
    assert not mesh.status()["models"][name]["ready"]


def test_tensors_that_a_reader_replaces_while_an_update_waits_are_the_ones_written(mesh, name, monkeypatch):
    arrays, got, waits = large(), blank(large()), threading.Event()
    mesh.publish(name, arrays)
    follower = mesh.follow(name, got)
    write = follower._lock.write
    monkeypatch.setattr(follower._lock, "write", lambda check: waits.set() or write(check))
    with follower.read():
        version = mesh.publish(name, step(arrays))
        assert waits.wait(30)
        got["a"] = got["a"].copy()
    follower.wait_for(version, 30)
    assert bits(got) == bits(arrays)


def test_both_ends_go_on_by_patches_after_lagging_and_after_a_restart(new_daemon):
    daemon, arrays, got = new_daemon().start(), large(), {}
    with weightsync.connect(daemon.folder, timeout=60) as mesh:
        mesh.publish("m", arrays)
        follower, updates = mesh.follow("m", got), mesh.updates("m", framework="numpy", sparse=True)
        copy = next(updates)[1]
        with counted() as traffic:
            with follower.read():
                for at in range(3):
                    mesh.publish("m", step(arrays, at))
                daemon.kill()
                daemon.launch()
                version = mesh.publish("m", step(arrays))
            follower.wait_for(version, 60)
            seen, changed = next(updates)
        for key, change in changed.items():
            is_patch = isinstance(change, weightsync.Patch)
            copy[key][change.indices if is_patch else ...] = change.values if is_patch else change
        assert seen == version and bits(got) == bits(copy) == bits(arrays)
        assert max(sum(traffic.uploads), traffic.downloaded) < SIZE / 20


@pytest.mark.parametrize(("revision", "older"), [(None, "the daemon"), ("3", "this Python package")])
def test_a_daemon_of_another_release_is_named_as_that(tmp_path_factory, revision, older):
    class Other(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            header = f"Weightsync-Api: {revision}\r\n" if revision else ""
            self.wfile.write(f"HTTP/1.1 200 OK\r\n{header}Content-Length: 2\r\n\r\n{{}}".encode())

    folder = tmp_path_factory.mktemp("other")
    (folder / "control.json").write_text(json.dumps({"socket": "s"}))
    with socketserver.UnixStreamServer(str(folder / "s"), Other) as server:
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        with pytest.raises(weightsync.WeightSyncError, match=f"Upgrade {older}") as caught:
            weightsync.connect(folder)
        thread.join()
    assert caught.value.code == "unsupported_version"
