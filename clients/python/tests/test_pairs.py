import weakref

import numpy as np
import pytest

import weightsync


def stored(mesh, name):
    tensors = {}
    mesh.load(name, tensors)
    return {key: each.tolist() for key, each in tensors.items()}


def test_pairs_are_sent_one_at_a_time_in_any_order(mesh, name):
    def pairs(order, value):
        before = None
        for key in order:
            assert before is None or before() is None
            box = [np.full(300_000, value + ord(key), np.float32)]
            before = weakref.ref(box[0])
            yield key, box.pop()

    first = mesh.publish(name, pairs("abc", 0), step=4, dtype="f16", metadata={"k": "v"}, files={"f": b"1"})
    assert (first.step, first.metadata, first.files, first.model_bytes) == (4, {"k": "v"}, ["f"], 1_800_000)
    assert mesh.publish(name, pairs("cab", 1), dtype="f16").changed_elements == 900_000
    assert mesh.publish(name, pairs("b", 2), dtype="f16", partial=True).missing == ["a", "c"]
    assert {key: set(each) for key, each in stored(mesh, name).items()} == {"a": {98}, "b": {100}, "c": {100}}


def test_a_buffer_that_is_used_again_is_no_tie_and_the_heads_ties_stay(mesh, name):
    def pairs(*values):
        buffer = np.zeros(2, np.int8)
        for key, value in zip("ab", values):
            buffer[:] = value
            yield key, buffer

    mesh.publish(name, pairs(1, 2))
    assert stored(mesh, name) == {"a": [1, 1], "b": [2, 2]}
    mesh.publish(name, dict.fromkeys("ab", np.zeros(2, np.int8)), new_layout=True)
    assert mesh.publish(name, pairs(3, 3)).model_bytes == 2


def test_pairs_that_go_wrong_publish_nothing(mesh, name):
    one = ("a", np.ones(2))

    def failing(error):
        yield one
        raise error

    for pairs, kind, text in [
        (failing(KeyError("mine")), KeyError, "mine"),
        (failing(ConnectionError("mine")), ConnectionError, "^mine$"),
        ([], weightsync.BadArgumentError, "no tensors"),
        ([np.ones(2)], weightsync.BadArgumentError, "pairs of a name"),
        ([one, one], weightsync.BadTensorError, "Two tensors"),
        ([one, ("b", "text")], weightsync.BadTensorError, "is a str"),
    ]:
        with pytest.raises(kind, match=text):
            mesh.publish(name, pairs)
    assert mesh.publish(name, [one]).seq == 1


def test_a_model_starts_from_a_base(mesh, owner, name):
    weights = {"a": np.random.default_rng(0).random(100_000, np.float32)}
    mesh.publish(name, weights)
    weights["a"][7] = 2
    with pytest.raises(weightsync.BadArgumentError, match="other@3"):
        mesh.publish(f"{name}-1", weights, base=3)
    mesh.publish(f"{name}-1", weights, base=f"{name}@1")
    mesh.async_publish(f"{name}-2", weights, base=name).result()
    for tuned in (f"{name}-1", f"{name}-2"):
        base = owner.cli("log", tuned)["versions"][0]["base"]
        assert (base["model"], base["seq"]) == (name, 1) and base["bytes"] < 4000
        assert stored(mesh, tuned) == {"a": weights["a"].tolist()}
