import numpy as np
import pytest

import weightsync
from weightsync._control.arguments import metric_pairs
from weightsync._publish.publication import contributed_as


def test_the_policy_the_open_round_and_the_log(mesh, remote, name):
    writer, learner = mesh, remote
    first = mesh.publish(name, {"w": np.zeros(4, np.float32)}, metadata={"run": "7"})
    policy = writer.set_policy(name, quorum=2, deadline=90, grace=0, outer_lr=0.5, outer_momentum=0.5, max_norm=None)
    assert (policy.deadline, policy.grace, policy.outer_lr, policy.top_k) == (90, 0, 0.5, None)
    model = {}
    sent = remote.contribute(name, {"w": np.ones(4, np.float32)}, base=remote.load(name, model), samples=3)
    open_round = learner.round(name)
    assert (open_round.base, open_round.quorum) == (first, 2)
    assert [(each.id, each.samples, each.staleness, each.lossy) for each in open_round.contributions] == [
        (sent.id, 3, 0, False)
    ]
    mesh.contribute(name, {"w": np.ones(4, np.float32)}, base=first, metrics={"loss": 0.5}, wait=True, timeout=60)
    merged, published = writer.log(name)
    assert (published, published.merge, merged.retained, merged.metadata["run"]) == (first, None, True, "7")
    assert (merged.merge.outer, merged.merge.state) == ({"lr": 0.5, "momentum": 0.5}, "afresh")
    assert mesh.load(name, model).merge == merged.merge
    assert {"loss": 0.5} in [each.metrics for each in merged.merge.contributors]
    assert set(model["w"]) == {0.75}
    assert len(writer.log(name, limit=1)) == 1


@pytest.mark.parametrize(
    ("changes", "words"), [({"topk": 0.1}, "top_k"), ({"top_k": 3}, "topK"), ({"grace": float("nan")}, "finite")]
)
def test_a_policy_that_makes_no_sense(mesh, name, changes, words):
    with pytest.raises(weightsync.BadArgumentError, match=words):
        mesh.set_policy(name, **changes)


def test_what_a_contribution_hands_over():
    assert [contributed_as(own, "BF16") for own in ("F64", "F32", "BF16", "U16")] == ["F32", "F32", "BF16", "BF16"]
    assert metric_pairs({"loss": np.float32(0.5)}) == ["loss=0.5"]
    with pytest.raises(weightsync.BadArgumentError):
        metric_pairs({"loss": [1, 2]})


def test_a_step_that_bf16_would_round_away_still_moves_the_model(mesh, name):
    base = mesh.publish(name, {"w": np.ones(20_000, np.float32)}, dtype="bf16")
    mesh.set_policy(name, quorum=1)
    mesh.contribute(name, {"w": np.full(20_000, 1.001, np.float32)}, base=base, wait=True, timeout=60)
    mesh.promote(name, "stable")
    merged = {}
    mesh.load(name, merged)
    assert 0.0008 < merged["w"].mean() - 1 < 0.0012
    assert mesh.log(name)[0].channels == ["stable"]
