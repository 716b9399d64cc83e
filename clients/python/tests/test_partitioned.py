"""FSDP1 and ZeRO-3, on two real ranks."""

import importlib.util
import os
import re
from functools import partial

import pytest
from ranks import Ranks, my

import weightsync

pytest.importorskip("torch")

import torch
import transformers
from test_sharded import IDS, adapted, bits, call, close, connect, llama, mixtral, peft, stored
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils._python_dispatch import TorchDispatchMode

from weightsync.transformers import WeightSyncCallback

FSDP = fsdp.FullyShardedDataParallel
ZERO = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    # Only the norms stay whole between steps.
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 40, "reduce_bucket_size": 10**5},
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


@pytest.fixture
def two(pool, owner, name):
    pool.each(connect, owner.folder, name)
    yield pool
    pool.each(close)


def load_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It would compile its own collectives, which takes a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def wrap(how, make, **options):
    """`my.model` is the module inside."""
    model = my.model = make()
    trained = [each for each in model.parameters() if each.requires_grad]
    if how == "zero":
        optimizer = torch.optim.SGD(trained, lr=0.02)
        my.weights = load_deepspeed().initialize(model=model, optimizer=optimizer, config=ZERO)[0]
        return
    layers = ModuleWrapPolicy([type(each) for each in model.modules() if type(each).__name__.endswith("DecoderLayer")])
    if isinstance(model, peft.PeftModel) and how == "fsdp":
        # A flat parameter is trained whole or not at all.
        def layers(module, recurse, nonwrapped_numel):
            return recurse or (isinstance(module, torch.nn.Linear) and module.weight.requires_grad)

    options |= {"auto_wrap_policy": layers, "use_orig_params": how == "fsdp-orig"}
    my.weights = FSDP(model, device_id=torch.device("cpu"), **options)
    my.optimizer = torch.optim.SGD(my.weights.parameters(), lr=0.02)


def train():
    ids = IDS.roll(my.rank)
    loss = my.weights(ids, labels=ids).loss
    if isinstance(my.weights, FSDP):
        loss.backward(), my.optimizer.step(), my.optimizer.zero_grad()
    else:
        my.weights.backward(loss), my.weights.step()


def gathered(select=dict):
    """By the framework itself."""
    with Collectives() as collectives:
        if isinstance(my.weights, FSDP):
            whole = bits(select(my.weights.state_dict()))
        else:
            with load_deepspeed().zero.GatheredParameters(list(my.model.parameters())):
                whole = bits(select(my.model.state_dict()))
    assert collectives.seen
    return whole


class Collectives(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        # The client sends to one rank at a time.
        self.seen |= "c10d" in operation.namespace and not re.search("send|recv", str(operation))
        return operation(*args, **options or {})


def without_gathering(method, path=None, **options):
    with Collectives() as collectives:
        weights = my.weights if path is None else my.model.get_submodule(path)
        result = getattr(my.mesh, method)(my.name, weights, **options)
    assert not collectives.seen
    return result.result() if method == "async_publish" else result


needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


@pytest.fixture(params=["fsdp", "fsdp-orig", pytest.param("zero", marks=needs_deepspeed)])
def how(request):
    return request.param


def experts():
    model = mixtral()
    model.set_experts_implementation("eager")
    return model


@pytest.mark.parametrize("make", [llama, experts])
def test_each_step_is_one_whole_version_and_no_rank_gathers(two, mesh, learner, name, how, make):
    two.each(wrap, how, make)
    # The wrapper, then the module inside it, as a trainer's callback gets it.
    for step, (method, path) in enumerate([("publish", None), ("async_publish", ""), ("publish", None)]):
        version = two.same(without_gathering, method, path, wait_for=1)
        assert version.seq == step + 1 and (step == 0 or version.changed_elements > 0)
        mirrored = transformers.AutoModelForCausalLM.from_pretrained(learner.flags[-1] / name)
        assert bits(mirrored) == two.same(gathered)
        two.each(train)
    mesh.publish(plain := f"{name}-plain", make())
    assert stored(mesh, name).keys() == stored(mesh, plain).keys()
    assert version.model_bytes == mesh.log(plain)[0].model_bytes


def test_a_submodule_goes_though_its_parameters_are_kept_outside_it(two, mesh, name, how):
    two.each(wrap, how, llama)
    two.each(train)
    two.same(without_gathering, "publish", "model.layers.1.mlp")
    prefix = "model.layers.1.mlp."
    whole = two.same(gathered)
    assert stored(mesh, name) == {key.removeprefix(prefix): whole[key] for key in whole if key.startswith(prefix)}


def lora():
    return adapted(0)


def of_adapter(state):
    return {name.replace(".default", ""): each for name, each in state.items() if "lora_" in name}


def test_an_adapter_goes_alone_and_knows_its_base(two, mesh, name, how):
    two.each(wrap, how, lora)
    for _ in range(2):
        two.each(train)
        two.same(without_gathering, "publish")
        assert stored(mesh, name) == two.same(gathered, of_adapter)
    mesh.load(name, other := adapted(1))
    other.base_model.model.model.embed_tokens.weight.data.neg_()
    with pytest.raises(weightsync.LayoutMismatchError, match="embed_tokens"):
        mesh.load(name, other)


def with_a_buffer():
    model = llama()
    model.model.layers[0].register_buffer("level", torch.tensor([0.5, 3.0]))
    return model


def test_mixed_precision_under_fsdp1_leaves_the_layout_as_it_was(two, mesh, name):
    narrow = fsdp.MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
    two.each(wrap, "fsdp", with_a_buffer, mixed_precision=narrow)
    for _ in range(2):
        two.same(without_gathering, "publish")
        two.each(train)
    two.same(without_gathering, "publish")
    assert stored(mesh, name) == two.same(gathered)


def refusals(folder):
    def cause(method, weights):
        with pytest.raises(weightsync.BadTensorError) as refusal:
            getattr(weightsync.connect(folder), method)(my.name, weights)
        return str(refusal.value)

    assert "before sharding" in cause("load", my.weights) and "before sharding" in cause("follow", my.weights)
    assert "FSDP1 or ZeRO-3" in cause("publish", dict(my.weights.named_parameters()))
    if isinstance(my.weights, FSDP):
        with FSDP.summon_full_params(my.weights):
            assert "summon_full_params" in cause("publish", my.weights)


def test_writes_and_loose_shards_are_refused(two, mesh, name, how):
    two.each(wrap, how, llama)
    version = two.same(call, "publish")
    two.each(refusals, mesh.dir)
    assert mesh.log(name)[0] == version


def odd():
    """Shards that are empty, or all padding, and of one shape."""
    torch.manual_seed(0)
    sizes = {"a": (1,), "b": (1,), "c": (3, 5), "e": (1,), "f": (1,)}
    return torch.nn.ParameterDict({name: torch.randn(size) for name, size in sizes.items()})


def test_shards_may_be_empty(two, mesh, name, how):
    two.each(wrap, how, odd)
    two.same(without_gathering, "publish")
    assert stored(mesh, name) == bits(odd())


def train_with_the_callback(folder):
    load_deepspeed()
    config = ZERO | {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto", "gradient_clipping": "auto"}
    settings = {"disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.01, "optim": "sgd", "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, max_steps=3, deepspeed=config, **settings)
    my.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    data = [{"input_ids": IDS[0].roll(shift), "labels": IDS[0].roll(shift)} for shift in range(8)]
    callback = WeightSyncCallback(my.name, every=2, mesh=my.mesh)
    trainer = transformers.Trainer(my.model, arguments, train_dataset=data, callbacks=[callback])
    trainer.train()
    my.weights = trainer.model_wrapped
    return type(my.weights).__name__


@needs_deepspeed
def test_a_trainer_under_zero_3_publishes_through_the_callback(two, mesh, name, tmp_path):
    llama().save_pretrained(tmp_path)
    assert two.same(train_with_the_callback, tmp_path) == "DeepSpeedEngine"
    assert [version.step for version in mesh.log(name)] == [3, 2, 0]
    assert stored(mesh, name) == two.same(gathered)


def fit_with_lightning(folder):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import FSDPStrategy

    from weightsync import lightning as ours

    class OnTheCpu(FSDPStrategy):
        """Lightning allows its own class only on a GPU."""

        def _setup_model(self, model):
            return FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)

    class Agent(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = llama(), torch.nn.Linear(1, 1)

        def training_step(self, ids, _):
            return self.critic(self.actor(ids, labels=ids).loss[None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    os.environ |= {"MASTER_PORT": "0", "GROUP_RANK": "0"}
    strategy = OnTheCpu(cluster_environment=TorchElasticEnvironment())
    callback = ours.WeightSyncCallback(my.name, submodule="actor", mesh=my.mesh)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, callbacks=callback, **quiet, max_steps=2
    )
    trainer.fit(Agent(), torch.utils.data.DataLoader(IDS.repeat(4, 1)))
    state = trainer.strategy.model.state_dict()
    return bits({name.removeprefix("actor."): each for name, each in state.items() if name.startswith("actor.")})


def test_lightning_under_fsdp1_publishes_a_submodule_and_starts_a_model_over(two, mesh, name, tmp_path):
    pytest.importorskip("lightning")
    earlier = mesh.publish(name, llama(3), step=7)
    assert two.same(fit_with_lightning, tmp_path) == stored(mesh, name)
    assert [version.step for version in mesh.log(name)] == [2, 2, 1, 0, 7]
    assert mesh.staleness(name, earlier) is None


def linear(rows):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(128, rows, bias=False))


def test_fp8_is_that_of_one_process_or_is_refused_by_name(two, mesh, name, how):
    two.each(wrap, how, partial(linear, 384))
    kind, cause = two.same(call, "publish", quantize="fp8")
    assert kind is weightsync.BadTensorError and "0.weight" in cause
    two.each(wrap, how, partial(linear, 256))
    two.same(without_gathering, "publish", quantize="fp8")
    mesh.publish(plain := f"{name}-plain", linear(256), quantize="fp8")
    assert stored(mesh, name) == stored(mesh, plain) and "0.weight_scale_inv" in stored(mesh, name)
