import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from arrays import bits, blank, nudge, weights

import weightsync

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex64",
]


def test_every_dtype_and_bit_pattern_reaches_another_daemon(mesh, remote, name):
    random = np.random.default_rng(1)
    sent = {dtype: np.frombuffer(random.bytes(8000), dtype).copy() for dtype in DTYPES[1:]}
    sent |= {"bool": random.random(999) < 0.5, "scalar": np.array(-0.0), "empty": np.zeros((0, 3), np.float32)}
    sent["signalling"] = np.full(100, 0x7F800001, np.uint32).view(np.float32)
    first = mesh.publish(name, sent)
    got = blank(sent)
    follower = remote.follow(name, got)
    follower.wait_for(first, timeout=30)
    assert bits(got) == bits(sent)
    for array in sent.values():
        if array.size > 1:
            array[[3, 7]] = array[[8, 9]]
    sent["signalling"].view(np.uint32)[5] = 0xFF800123
    follower.wait_for(mesh.publish(name, sent), timeout=30)
    assert bits(got) == bits(sent)


def test_a_version_carries_its_facts(mesh, name):
    first = mesh.publish(name, weights(), step=2**64 - 1, metadata={"run": "é"}, files={"config.json": b"{}"})
    assert (first.seq, first.step, first.metadata, first.files) == (1, 2**64 - 1, {"run": "é"}, ["config.json"])
    second = mesh.publish(name, weights(1), step=0)
    assert (second.parent, second.step, second.model_bytes) == (first.id, 0, 241208)
    assert mesh.status()["models"][name]["id"] == second.id
    got = {}
    assert mesh.load(name, got, at=first) == first != second
    assert bits(got) == bits(weights())


@pytest.mark.parametrize("model", ["org/model", "..", "a b+c?d#e%", "模型"])
def test_any_name_is_a_name(mesh, model):
    sent = {"2": np.arange(3), "whole:1": np.arange(4), "": np.arange(5)}
    mesh.publish(model, sent)
    got = {}
    assert mesh.follow(model, got).version.model == model
    assert bits(got) == bits(sent)
    assert list(got) == list(sent)


def test_arrays_of_any_memory_order_are_read_and_written(mesh, name):
    grid = np.arange(6000, dtype=np.float32).reshape(60, 100)
    sent = {"transposed": grid.T, "strided": grid[0, ::-2], "big": grid.astype(">f4")}
    mesh.publish(name, sent | {"number": np.float32(3)})
    got = {
        "transposed": np.zeros((60, 100), "f4").T,
        "strided": np.zeros(100, "f4")[::2],
        "big": np.zeros((60, 100), ">f4"),
    }
    follower = mesh.follow(name, got, partial=True)
    assert bits(got) == bits(sent)
    grid[0, 5] = sent["big"][9, 9] = -1
    mesh.publish(name, sent, partial=True, wait=True)
    assert follower.version.seq == 2
    assert bits(got) == bits(sent)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_the_client_casts_as_the_daemon_does(mesh, name, dtype):
    words = np.random.default_rng(2).integers(0, 2**32, 1_100_000, dtype=np.uint32)
    words[::2] = words[::2] & 0xFFFF0000 | 0x8000
    floats = words.view(np.float32)[~np.isnan(words.view(np.float32))]
    # The daemon refuses a cast that overflows.
    floats = floats[np.isinf(floats) | (abs(floats) < (65520 if dtype == "f16" else 3.39e38))]
    mesh.publish(
        name,
        {"client": floats, "daemon": floats.astype(np.float64), "int": np.arange(3)},
        dtype=dtype,
        allow_non_finite=True,
    )
    got = {}
    mesh.load(name, got)
    assert got["client"].tobytes() == got["daemon"].tobytes() != floats.tobytes()
    assert got["int"].dtype == np.arange(3).dtype


@pytest.mark.parametrize(("dtype", "largest", "past"), [("f16", 65519, 65520), ("bf16", 3.396e38, 3.397e38)])
def test_a_cast_that_would_make_a_value_infinite_is_refused(mesh, name, dtype, largest, past):
    with pytest.raises(weightsync.NonFiniteError, match="keep_dtype"):
        mesh.publish(name, {"w": np.array([np.inf, -past], np.float32)}, dtype=dtype)
    assert mesh.publish(name, {"w": np.array([np.inf, -largest], np.float32)}, dtype=dtype).seq == 1


def test_bf16_fills_wider_floats_or_its_own_bits(mesh, name):
    sent = {"w": np.zeros(1000, np.float32)}
    mesh.publish(name, sent, dtype="bf16")
    targets = [{"w": np.ones(1000, dtype)} for dtype in (np.float64, np.float32, np.float16, np.uint16)]
    for target in targets:
        mesh.follow(name, target)
    sent["w"][7] = -1.501
    mesh.publish(name, sent, dtype="bf16", wait=True)
    assert [target["w"][6:8].tolist() for target in targets] == [[0, -1.5]] * 3 + [[0, 0xBFC0]]


def test_expect_guards_the_head(mesh, name):
    first = mesh.publish(name, weights(), expect=0)
    mesh.publish(name, weights(1), expect=first)
    for stale in (0, 1, first):
        with pytest.raises(weightsync.HeadMovedError) as caught:
            mesh.publish(name, weights(2), expect=stale)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.retryable, error.details["head"]["seq"]) == ("head_moved", False, 2)


def test_a_partial_publish_keeps_the_rest(mesh, name):
    mesh.publish(name, weights())
    given = {"b": weights(1)["b"], "extra": np.ones(1)}
    for call in (mesh.publish, lambda *given, partial: mesh.contribute(*given, base=1, partial=partial)):
        with pytest.raises(weightsync.LayoutMismatchError, match="no place for 'extra'"):
            call(name, given, partial=True)
    assert mesh.publish(name, given, partial=True, ignore=["cou", "ext"]).missing == ["w"]
    got = {}
    mesh.load(name, got)
    assert bits(got) == bits(weights() | {"b": weights(1)["b"]})


def test_the_daemons_refusals_have_names(mesh, remote, name):
    mesh.publish(name, weights())
    with pytest.raises(weightsync.LayoutMismatchError) as caught:
        mesh.publish(name, weights() | {"w": np.zeros(8_000_000, np.float32)})
    assert caught.value.code == "shape_mismatch"
    poisoned = weights() | {"b": np.full(300, np.nan, np.float32)}
    with pytest.raises(weightsync.NonFiniteError):
        mesh.publish(name, poisoned)
    with pytest.raises(weightsync.ForbiddenError):
        remote.publish(name, weights())
    with pytest.raises(weightsync.NotFoundError, match="It has"):
        mesh.load("misspelt", {}, timeout=0)
    assert mesh.publish(name, poisoned, allow_non_finite=True).seq == 2


@pytest.mark.parametrize(
    ("given", "options", "code"),
    [
        ({"w": [1.0]}, {}, "bad_tensor"),
        ({"w": np.array(["text"])}, {}, "bad_tensor"),
        ({1: np.ones(1)}, {}, "bad_tensor"),
        ({"__metadata__": np.ones(1)}, {}, "bad_tensor"),
        ([np.ones(1)], {}, "bad_argument"),
        ({}, {}, "bad_argument"),
        (weights(), {"dtype": "int8"}, "bad_argument"),
        (weights(), {"step": -1}, "bad_argument"),
        (weights(), {"step": 1.5}, "bad_argument"),
        (weights(), {"timeout": -1}, "bad_argument"),
        (weights(), {"metadata": {"loss": 1.5}}, "bad_argument"),
        (weights(), {"metadata": {"weightsync.tied": "{}"}}, "bad_argument"),
        (weights(), {"files": {"config.json": "{}"}}, "bad_argument"),
    ],
)
def test_bad_input_publishes_nothing(mesh, name, given, options, code):
    with pytest.raises(weightsync.WeightSyncError) as caught:
        mesh.publish(name, given, **options)
    assert caught.value.code == code
    assert mesh.status()["models"].get(name, {"seq": 0})["seq"] == 0


def test_a_script_needs_no_torch_and_exits_without_closing(owner, mesh, name, monkeypatch):
    sent = weights()
    nudge(sent, 0)
    mesh.publish(name, sent)
    monkeypatch.setenv("WEIGHTSYNC_DIR", str(owner.folder))
    script = """
import json, sys, weightsync
mesh = weightsync.connect()
follower = mesh.follow(sys.argv[1], {})
version, changed = next(mesh.updates(sys.argv[1]))
print(json.dumps([follower.version.seq, type(changed["w"]).__name__, "torch" in sys.modules]))
"""
    done = subprocess.run([sys.executable, "-c", script, name], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout) == [1, "ndarray", False]
