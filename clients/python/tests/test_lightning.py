import pytest

import weightsync

lightning = pytest.importorskip("lightning")

import torch  # noqa: E402
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint  # noqa: E402

from weightsync.lightning import WeightSyncCallback  # noqa: E402


class Agent(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = torch.nn.Linear(4, 2), torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.critic(self.actor(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(folder, *callbacks, resume=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(default_root_dir=folder, callbacks=list(callbacks), max_steps=5, **quiet | settings)
    trainer.fit(agent := Agent(), torch.utils.data.DataLoader(torch.randn(20, 4)), ckpt_path=resume)
    return agent


def steps(mesh, name):
    return [version.step for version in mesh.log(name)][::-1]


def holds(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_one_submodule_is_published_once_a_step(mesh, remote, name, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_DIR", str(mesh.dir))
    follower = remote.follow(name, actor := torch.nn.Linear(4, 2))
    callback = WeightSyncCallback(name, submodule="actor", every=2, wait_for=1)
    agent = fit(tmp_path, callback, accumulate_grad_batches=3)
    assert steps(mesh, name) == [0, 2, 4, 5]
    assert follower.version == callback.version
    holds(actor, agent.actor)


def test_the_last_version_has_the_weights_that_a_later_callback_averaged(mesh, name, tmp_path):
    agent = fit(tmp_path, WeightSyncCallback(name, mesh=mesh), EMAWeightAveraging(decay=0.5))
    served = Agent()
    assert mesh.load(name, served).changed_elements > 0
    holds(served, agent)


def test_a_submodule_that_is_not_there_fails_before_training(mesh, name, tmp_path):
    with pytest.raises(weightsync.BadArgumentError, match=r"no submodule .policy.*actor.*critic"):
        fit(tmp_path, WeightSyncCallback(name, submodule="policy", mesh=mesh))


def test_a_run_that_resumes_abandons_the_later_versions_and_a_new_one_all(mesh, name, tmp_path):
    def ages():
        return [mesh.staleness(name, version) for version in mesh.log(name)][::-1]

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(tmp_path, WeightSyncCallback(name, mesh=mesh, every=2), saving)
    fit(tmp_path, WeightSyncCallback(name, mesh=mesh, every=2), resume=tmp_path / "step=3.ckpt")
    assert steps(mesh, name) == [0, 2, 4, 5, 3, 4, 5]
    assert ages() == [4, 3, None, None, 2, 1, 0]
    fit(tmp_path, WeightSyncCallback(name, mesh=mesh, every=9))
    assert ages() == [*[None] * 7, 1, 0]
