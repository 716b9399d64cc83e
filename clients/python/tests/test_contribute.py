import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightsync
from weightsync._tensors.names import matches


def test_f32_learners_merge_into_a_bf16_model_and_keep_what_is_local(owner, mesh, remote, name):
    mesh.publish(name, {"w": np.zeros(100, np.float32), "bn.mean": np.zeros(4, np.float32)}, dtype="bf16")
    owner.cli("round", name, "--quorum", "2", "--exclude", "*.mean")
    models = [{}, {}]

    def learn(client, model, value, samples):
        base = client.load(name, model)
        model["w"] += value
        model["bn.mean"] += 7
        return client.contribute(name, model, base=base, samples=samples, wait=True, timeout=60)

    with ThreadPoolExecutor() as pool:
        done = list(pool.map(learn, (mesh, remote), models, (1, 5), (300, 100)))
    assert [(each.status, each.version.seq) for each in done] == [("merged", 2)] * 2
    model = models[1]
    merged = remote.load(name, model, keep_local=True)
    assert (merged, merged.kind) == (done[0].version, "merge")
    assert (set(model["w"]), set(model["bn.mean"])) == ({2}, {7})
    remote.load(name, model)
    assert set(model["bn.mean"]) == {0}


def test_a_partial_contribution_and_a_stale_one(owner, mesh, remote, name):
    mesh.publish(name, {"a": np.zeros(4), "b": np.zeros(4)})
    owner.cli("round", name, "--quorum", "1")
    model = {}
    base = remote.load(name, model)
    with pytest.raises(weightsync.LayoutMismatchError):
        remote.contribute(name, {"a": np.ones(4)}, base=base)
    remote.contribute(name, {"a": np.ones(4)}, base=base, partial=True, wait=True, timeout=60)
    remote.load(name, model)
    assert (set(model["a"]), set(model["b"])) == ({1}, {0})
    with pytest.raises(weightsync.StaleBaseError) as caught:
        remote.contribute(name, model | {"b": np.ones(4)}, base=base, wait=True, timeout=60)
    assert caught.value.details["head"]["seq"] == 2


def test_only_a_star_is_special_in_a_pattern():
    seeded = random.Random(0)
    for _ in range(5000):
        name = "".join(seeded.choices("a.?", k=seeded.randrange(5)))
        pattern = "".join(seeded.choices("a.?**", k=seeded.randrange(5)))
        assert matches(name, pattern) == bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name))
