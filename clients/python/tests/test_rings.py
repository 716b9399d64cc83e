import errno
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from arrays import bits

import weightsync
from weightsync import _ring

pytestmark = pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="no shared memory")


def large(seed=0):
    """More than goes round the ring once, in sizes that fall across its segments."""
    random = np.random.default_rng(seed)
    sizes = {"a": 3_000_001, "b": 7, "c": 1_500_003, "d": 5_000_011, "e": 1}
    return {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}


def held(mesh, name):
    got = {}
    mesh.load(name, got)
    return bits(got)


@pytest.fixture
def rings(monkeypatch):
    """The name of the ring of each upload that has one."""
    names, carry = [], _ring.Ring.carry
    monkeypatch.setattr(_ring.Ring, "carry", lambda ring, chunks: names.append(ring.name) or carry(ring, chunks))
    return names


def test_one_ring_carries_whole_sparse_and_dense_versions_and_leaves_no_file(mesh, remote, name, rings):
    arrays = large()
    got = {}
    follower = remote.follow(name, got)
    for change in (slice(0), slice(None, None, 997), slice(1_000_000, 2_000_000), slice(None)):
        for array in arrays.values():
            array[change] += 1
        follower.wait_for(mesh.publish(name, arrays), timeout=60)
        assert bits(got) == bits(arrays)
    assert rings == [rings[0]] * 4
    assert not Path("/dev/shm", rings[0]).exists()


def test_tensors_that_are_cast_skipped_or_tied_may_lie_between_the_others(mesh, name):
    arrays = large()
    mesh.publish(name, arrays | {"twin": arrays["c"]})
    arrays = large(1)
    mixed = {"a": arrays["a"], "extra": np.zeros(9_000_000, np.float32), "d": arrays["d"].astype(np.float64)}
    published = mesh.publish(name, mixed | {"c": arrays["c"], "twin": arrays["c"].copy()}, partial=True, dtype="f32")
    assert published.unexpected == ["extra"]
    assert held(mesh, name) == bits(arrays | {"twin": arrays["c"], "b": large()["b"], "e": large()["e"]})


@pytest.mark.parametrize("options", [{"expect": 7}, {"step": -1}, {}])
def test_a_refusal_ends_the_upload_and_the_next_one_works(mesh, name, options):
    arrays = large()
    mesh.publish(name, arrays)
    arrays["a"][5] = 0 if options else np.inf
    with pytest.raises((weightsync.HeadMovedError, weightsync.BadArgumentError, weightsync.NonFiniteError)):
        mesh.publish(name, arrays, **options)
    arrays["a"][5] = 2
    assert mesh.publish(name, arrays).changed_elements == 1


def test_uploads_at_the_same_time_do_not_share_a_ring(mesh, name):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: mesh.publish(f"{name}{seed}", large(seed)), range(3)))
    assert all(held(mesh, f"{name}{seed}") == bits(large(seed)) for seed in range(3))


@pytest.mark.parametrize("trouble", ["full", "apart"])
def test_without_shared_memory_the_socket_serves(mesh, name, rings, monkeypatch, tmp_path, caplog, trouble):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "full":
        monkeypatch.setattr(os, "posix_fallocate", full)
    else:
        monkeypatch.setattr(_ring, "_FOLDER", str(tmp_path))
    with caplog.at_level(logging.INFO, "weightsync"):
        mesh.publish(name, large())
    assert held(mesh, name) == bits(large())
    assert not rings and "through the socket" in caplog.text


def test_a_daemon_can_name_only_an_empty_file_of_its_own_kind(monkeypatch, tmp_path):
    monkeypatch.setattr(_ring, "_FOLDER", str(tmp_path))
    (tmp_path / "weightsync-aa").write_text("kept")
    (tmp_path / "empty").touch()
    (tmp_path / "weightsync-bb").symlink_to(tmp_path / "empty")
    for name in ("weightsync-aa", "weightsync-bb", "empty", "weightsync-aa/../empty"):
        with pytest.raises(OSError):
            _ring._map(name, 4096)
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["", "kept", ""]
