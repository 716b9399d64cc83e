import os
from collections import namedtuple

import numpy as np
import pytest
from arrays import bits, blank, nudge, weights

import weightsync

Pair = namedtuple("Pair", "left right")


def nested(flat):
    return {"layers": [{"w": flat["w"]}, (flat["b"],)], "state": {7: Pair(flat["count"], {})}}


def test_a_nested_dict_goes_under_dotted_names_and_is_followed_in_place(mesh, name):
    trained, served = weights(), blank(weights())
    mesh.publish(name, nested(trained))
    mesh.load(name, flat := {})
    assert list(flat) == ["layers.0.w", "layers.1.0", "state.7.left"]
    tree = nested(served)
    with mesh.follow(name, tree) as follower:
        nudge(trained, 1)
        assert mesh.publish(name, nested(trained), wait=True).changed_elements == 51
        assert bits(served) == bits(trained)
        tree["layers"][0] = {"w": np.zeros_like(served["w"])}
        with follower.read(60):
            assert np.array_equal(tree["layers"][0]["w"], trained["w"])


def test_a_part_of_a_tree_is_loaded(mesh, name):
    mesh.publish(name, nested(trained := weights()))
    part = {"layers": [{"w": np.zeros_like(trained["w"])}]}
    with pytest.warns(weightsync.WeightSyncWarning, match="no place"):
        mesh.load(name, part, partial=True)
    assert np.array_equal(part["layers"][0]["w"], trained["w"])


def test_a_tree_that_cannot_be_named_is_refused(mesh, name):
    one, loop = np.ones(2), {}
    loop["self"] = loop
    for tree, cause in [
        ({"a.b": one, "a": {"b": one}}, "Two tensors are named .a.b"),
        ({"a": {1.5: one}}, "cannot name"),
        ({"model": {"w": one}, "trainer": {"epoch": 3}}, "trainer.epoch. is a int"),
        (loop, "hold itself"),
    ]:
        with pytest.raises(weightsync.BadTensorError, match=cause):
            mesh.publish(name, tree)


@pytest.fixture
def jax():
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "TPU_SKIP_MDS_QUERY": "1"}
    return pytest.importorskip("jax")


def parameters(jax, value):
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
    zeros = jax.numpy.zeros(6)
    kernel = jax.device_put(np.arange(24, dtype="f4").reshape(4, 6) * value, rows)
    return {"dense": {"kernel": kernel, "bias": zeros}, "norms": [zeros, jax.numpy.full(3, value, "bfloat16")]}


def described(jax, tree):
    return jax.tree.map(lambda each: (each.dtype, each.sharding, each.committed, np.asarray(each).tobytes()), tree)


def test_jax_arrays_are_published_loaded_and_followed(jax, mesh, name):
    trained, loaded, served = (parameters(jax, value) for value in (1.5, 0, 0))
    first = mesh.publish(name, trained)
    assert mesh.load(name, loaded) == first
    assert described(jax, loaded) == described(jax, trained)
    with mesh.follow(name, served) as follower:
        before = served["dense"]["kernel"]
        # The two that were one array now differ.
        trained["dense"] = jax.tree.map(lambda each: each + 1, trained["dense"])
        second = mesh.async_publish(name, trained, wait=True).result()
        with follower.read() as version:
            assert (version, version.changed_elements) == (second, 30)
            assert described(jax, served) == described(jax, trained)
        assert np.array_equal(before, loaded["dense"]["kernel"])


def test_jax_arrays_that_cannot_be_read_or_replaced_are_refused(jax, mesh, name):
    gone = jax.numpy.ones(3)
    gone.delete()
    for array in (gone, jax.random.key(0)):
        with pytest.raises(weightsync.BadTensorError, match=r"a\.b. cannot be read"):
            mesh.publish(name, {"a": {"b": array}})
    frozen = {"a": (jax.numpy.ones(3),)}
    mesh.publish(name, frozen)
    with pytest.raises(weightsync.BadTensorError, match="in a tuple"):
        mesh.load(name, frozen)
