from pathlib import Path

import pytest

import weightsync

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from weightsync.transformers import WeightSyncCallback  # noqa: E402

BASE = Path(__file__).resolve().parents[3] / "test/fixtures/folders/lora-base"
IDS = torch.tensor([[1, 5, 9, 2, 7, 3, 11, 4]])


def load(path=BASE):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def train(tmp_path, *callbacks, **settings):
    data = [{"input_ids": IDS[0].roll(shift), "labels": IDS[0].roll(shift)} for shift in range(8)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=5, use_cpu=True, disable_tqdm=True, **{"save_strategy": "no", **settings}
    )
    trainer = transformers.Trainer(load(), arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))
    trainer.train()
    return trainer.model.eval()


def steps(owner, name):
    return [version["step"] for version in owner.cli("log", name)["versions"]][::-1]


def computes_as(one, other):
    return torch.equal(one.eval()(IDS).logits, other.eval()(IDS).logits)


def test_the_first_every_nth_and_the_last_step_are_published(owner, learner, remote, name, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_DIR", str(owner.folder))
    served = load()
    follower = remote.follow(name, served)
    callback = WeightSyncCallback(name, every=2, wait_for=1)
    trained = train(tmp_path, callback)
    assert steps(owner, name) == [0, 2, 4, 5]
    assert follower.version == callback.version
    assert computes_as(served, trained) and not computes_as(served, load())
    assert computes_as(load(learner.flags[-1] / name), trained)


def test_the_best_model_is_the_last_version_if_the_trainer_goes_back_to_it(owner, mesh, name, tmp_path):
    each_step = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trained = train(tmp_path, WeightSyncCallback(name, mesh=mesh), **each_step, **best)
    assert steps(owner, name) == [0, 1, 2, 3, 4, 5, 5]
    served = load()
    assert mesh.load(name, served).changed_elements > 0
    assert computes_as(served, trained)


def test_a_step_that_fails_is_a_warning_and_training_goes_on(owner, mesh, name, tmp_path):
    class Spoil(transformers.TrainerCallback):
        """Stands on both sides of the callback, so that it alone sees the NaN."""

        kept = None

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                weight = next(model.parameters()).data.view(-1)
                weight[0], self.kept = (torch.nan, float(weight[0])) if self.kept is None else (self.kept, None)

    spoil = Spoil()
    with pytest.warns(weightsync.WeightSyncWarning, match="step 2 .* NaN"):
        train(tmp_path, spoil, WeightSyncCallback(name, mesh=mesh), spoil)
    assert steps(owner, name) == [0, 1, 3, 4, 5]


def test_wrong_arguments_fail_before_training():
    for options in ({"every": 0}, {"step": 3}):
        with pytest.raises(weightsync.BadArgumentError):
            WeightSyncCallback("m", **options)
    with pytest.raises(TypeError, match="dytpe"):
        WeightSyncCallback("m", dytpe="bf16")
