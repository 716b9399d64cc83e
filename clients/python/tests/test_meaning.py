"""A follower computes what its publisher does, or refuses the version. Each case is judged by outputs."""

import copy
import json
import shutil

import pytest
from test_libraries import FOLDERS, IDS, adapted, causal, outputs, pipeline, same, sentence, unet

import weightsync

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
nn = torch.nn

BASE = FOLDERS / "lora-base"
pytestmark = pytest.mark.filterwarnings("error::weightsync.WeightSyncWarning")


@torch.no_grad()
def shake(model, part=""):
    for name, parameter in model.named_parameters():
        if part in name and parameter.is_floating_point():
            parameter += torch.randn_like(parameter) * 0.1
    return model


def lora(base=None, **settings):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **settings})
    return shake(peft.get_peft_model(base or causal(BASE), config).eval(), "default")


def under(model, adapter):
    model.set_adapter(adapter)
    return outputs(model)


def llama(**settings):
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2, **settings)).eval()


def test_a_follower_stays_with_its_adapter_when_it_must_start_afresh(mesh, name):
    trainer, served = lora(), lora()
    served.load_adapter(FOLDERS / "lora-adapter", "ref")
    mesh.publish(name, trainer)
    follower = mesh.follow(name, served)
    reference = under(served, "ref")
    follower.wait_for(mesh.publish(name, shake(trainer, "lora").bfloat16(), new_layout=True), timeout=30)
    assert torch.equal(outputs(served), reference)
    assert all(
        torch.equal(served.state_dict()[key], each.float())
        for key, each in trainer.state_dict().items()
        if "lora" in key
    )


def test_each_adapter_has_its_own_model_and_no_tensor_has_two_followers(owner, mesh, name):
    trainer, served, other = lora(), lora(), f"{name}-other"
    for model in (trainer, served):
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    shake(trainer, "other")
    first = mesh.follow(name, served)
    with pytest.raises(weightsync.BadArgumentError, match="Another follower"):
        mesh.follow(other, served)
    with pytest.raises(weightsync.BadArgumentError, match="no adapter 'third'"):
        mesh.follow(other, served, adapter="third")
    second = mesh.follow(other, served, adapter="other")
    first.wait_for(mesh.publish(name, trainer), timeout=30)
    base = second.wait_for(mesh.async_publish(other, trainer, adapter="other").result(30), timeout=30)
    mesh.set_policy(other, quorum=1)
    merged = mesh.contribute(other, shake(trainer, "other"), adapter="other", base=base, wait=True, timeout=30)
    second.wait_for(merged.version, timeout=30)
    assert all(torch.equal(under(served, each), under(trainer, each)) for each in ("other", "default"))
    first.close()
    mesh.follow(other, served)
    assert torch.equal(outputs(served), under(trainer, "other"))


def quantised(kind, folder):
    if kind in ("int8", "float8"):
        ao = pytest.importorskip("torchao.quantization")
        config = ao.Int8WeightOnlyConfig() if kind == "int8" else ao.Float8WeightOnlyConfig()
        return causal(folder, quantization_config=transformers.TorchAoConfig(config))
    pytest.importorskip("bitsandbytes")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": kind == "nested"}
    config = transformers.BitsAndBytesConfig(**{"load_in_8bit": True} if kind == "8 bits" else four)
    return causal(folder, quantization_config=config, device_map="cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("llama") for _ in range(3)]
    for folder in folders:
        llama().save_pretrained(folder)
    return folders


@pytest.mark.parametrize("kind", ["nested", "8 bits", "int8", "offloaded"])
def test_an_adapter_syncs_over_a_base_of_any_kind_but_not_over_another(mesh, name, kind, saved):
    def over(folder):
        if kind == "offloaded":
            return pytest.importorskip("accelerate").cpu_offload(lora(causal(folder)), torch.device("cpu"))
        return lora(quantised(kind, folder))

    trainer, served = lora(causal(saved[0])) if kind == "offloaded" else over(saved[0]), over(saved[0])
    follower = mesh.follow(name, served)
    for _ in range(2):
        follower.wait_for(mesh.publish(name, shake(trainer, "lora")), timeout=30)
        with follower.read():
            assert same(trainer, served)
    assert set(next(mesh.updates(name))[1]) == set(peft.get_peft_model_state_dict(lora(causal(saved[0]))))
    mesh.load(name, lora(causal(saved[0], dtype=torch.bfloat16)))
    with pytest.raises(weightsync.LayoutMismatchError, match="base"):
        mesh.load(name, over(saved[1]))
    mesh.publish(name, served)
    mesh.load(name, again := over(saved[0]))
    assert same(trainer, again)


@pytest.mark.parametrize("kind", ["4 bits", "nested", "8 bits", "int8", "float8"])
def test_modules_that_are_quantised_alike_sync_exactly(mesh, name, kind, saved, caplog):
    served = quantised(kind, saved[2])
    follower = mesh.follow(name, served)
    for folder in (saved[0], saved[1], saved[1]):
        trainer = quantised(kind, folder)
        follower.wait_for(mesh.publish(name, trainer), timeout=30)
        for _ in range(2):
            with follower.read():
                assert same(trainer, served)
    assert "did not hold" not in caplog.text
    with pytest.raises(weightsync.LayoutMismatchError):
        mesh.load(name, causal(saved[0]), partial=True)


def test_another_way_to_quantise_is_refused_and_a_float8_trainer_is_plain(mesh, name):
    ao, float8 = pytest.importorskip("torchao.quantization"), pytest.importorskip("torchao.float8")
    one, other, trainer, served = (nn.Sequential(nn.Linear(16, 16)) for _ in range(4))
    ao.quantize_(one, ao.Int8WeightOnlyConfig()), ao.quantize_(other, ao.Int8DynamicActivationInt8WeightConfig())
    mesh.publish(name, one)
    for partial in (False, True):
        with pytest.raises(weightsync.LayoutMismatchError):
            mesh.load(name, other, partial=partial)
    plain, x = copy.deepcopy(trainer), torch.randn(2, 16)
    float8.convert_to_float8_training(trainer, config=float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True))
    mesh.publish(name, trainer, new_layout=True)
    mesh.load(name, served)
    assert torch.equal(served(x), plain(x))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"init_lora_weights": "pissa"}, {}),
        ({"trainable_token_indices": [1, 2]}, {"trainable_token_indices": [2, 1]}),
        ({"alora_invocation_tokens": [9]}, {}),
    ],
)
def test_an_adapter_whose_tensors_mean_something_else_is_refused(mesh, name, theirs, ours):
    trainer, served, alike = lora(**theirs), lora(**ours), lora(**theirs, lora_dropout=0.3, revision="other")
    before = outputs(served)
    mesh.publish(name, trainer)
    for call in (mesh.follow, lambda *given: mesh.contribute(*given, base=1)):
        with pytest.raises(weightsync.LayoutMismatchError, match=next(iter(theirs))):
            call(name, served)
    mesh.load(name, alike)
    assert torch.equal(outputs(served), before) and same(trainer, alike)


def test_an_adapter_is_refused_over_a_base_that_has_changed_unless_that_is_meant(mesh, name):
    trainer, served = lora(), lora()
    mesh.publish(name, trainer)
    follower = mesh.follow(name, served)
    mesh.load(name, lora(causal(BASE, dtype=torch.float16)))
    for other in (lora(shake(causal(BASE), "down_proj")), lora(causal(BASE, rms_norm_eps=0.1))):
        with pytest.raises(weightsync.LayoutMismatchError, match=r"may_differ=\['base'\]"):
            mesh.load(name, other)
        assert mesh.load(name, other, may_differ=["base"]).seq == 1
    before = outputs(served)
    trainer.merge_adapter()
    assert follower.wait_for(mesh.publish(name, trainer), timeout=30).seq == 2
    trainer.unmerge_adapter()
    trainer.get_decoder().layers[0].self_attn.q_proj.weight.data *= 2
    with pytest.raises(weightsync.LayoutMismatchError, match="base"):
        follower.wait_for(mesh.publish(name, shake(trainer, "lora")), timeout=30)
    assert torch.equal(outputs(served), before)


def test_a_setting_that_changes_outputs_is_refused_and_a_label_is_not(mesh, name):
    served = llama()
    follower = mesh.follow(name, served)
    labels = {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": 0, "max_position_embeddings": 99}
    trainer = llama(**labels, run_name="x", initializer_range=0.1)
    follower.wait_for(mesh.publish(name, trainer), timeout=30)
    for changed in ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, {"hidden_act": "relu"}):
        with pytest.raises(weightsync.LayoutMismatchError, match=next(iter(changed))):
            follower.wait_for(mesh.publish(name, llama(**changed)), timeout=30)
        assert same(trainer, served)


@pytest.mark.parametrize(
    ("folder", "load", "file", "change"),
    [
        ("diffusers-pipeline/unet", unet, "config.json", {"act_fn": "relu"}),
        ("diffusers-pipeline", pipeline, "scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}),
        ("sentence-dense", sentence, "1_Pooling/config.json", {"pooling_mode": "max"}),
    ],
)
def test_the_settings_of_other_libraries_are_compared(mesh, name, folder, load, file, change, tmp_path):
    changed = shutil.copytree(FOLDERS / folder, tmp_path / "model")
    (changed / file).write_text(json.dumps(json.loads((changed / file).read_text()) | change))
    trainer, served = load(changed), load(FOLDERS / folder)
    assert not same(trainer, served)
    mesh.publish(name, trainer)
    with pytest.raises(weightsync.LayoutMismatchError, match=next(iter(change))):
        mesh.load(name, served)


class Hooked(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("total", self.weight.detach().sum(0), persistent=False)
        self.register_load_state_dict_post_hook(lambda module, _: setattr(module, "total", module.weight.sum(0)))

    def forward(self, x):
        return super().forward(x) + self.total


def levit():
    sizes = {"hidden_sizes": [16, 16, 16], "num_attention_heads": [1, 1, 1], "depths": [1, 1, 1], "key_dim": [8, 8, 8]}
    return transformers.LevitModel(transformers.LevitConfig(image_size=64, **sizes))


def rwkv():
    config = transformers.RwkvConfig(vocab_size=16, hidden_size=8, num_hidden_layers=3, rescale_every=1)
    return transformers.RwkvModel(config)


@pytest.mark.parametrize(("build", "x"), [(Hooked, torch.ones(1, 8)), (levit, torch.ones(1, 3, 64, 64)), (rwkv, IDS)])
@torch.no_grad()
def test_what_a_module_derives_from_its_weights_is_refreshed(mesh, name, build, x, caplog):
    trainer, served = build().eval(), build().eval()
    follower = mesh.follow(name, served)
    for is_evaluated in (False, False, True):
        fresh = build().eval()
        fresh.load_state_dict(shake(trainer).state_dict())
        if is_evaluated:
            trainer(x)
        follower.wait_for(mesh.publish(name, trainer), timeout=30)
        with follower.read():
            assert torch.equal(served(x)[0], fresh(x)[0])
    assert "did not hold" not in caplog.text


def test_what_torch_or_peft_would_load_syncs(mesh, name):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    trainer, served = (peft.get_peft_model(causal(BASE), copy.deepcopy(config)).eval() for _ in range(2))
    mesh.publish(name, trainer)
    mesh.load(name, served)
    assert same(trainer, served)
    with pytest.warns(FutureWarning):
        old, new, x = (
            nn.utils.weight_norm(nn.Linear(4, 4)),
            nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            torch.ones(4),
        )
    mesh.publish(name, shake(old), new_layout=True)
    mesh.load(name, new)
    assert torch.equal(old(x), new(x))


def test_buffers_are_marked_so_momentum_leaves_a_variance_positive(mesh, name):
    model = nn.Linear(4, 4)
    model.register_buffer("var", torch.ones(4))
    mesh.publish(name, model)
    mesh.set_policy(name, quorum=1, outer_lr=0.7, outer_momentum=0.9)
    for variance in (0.25, 0.0625):
        base = mesh.load(name, model)
        model.var.fill_(variance)
        mesh.contribute(name, shake(model), base=base, wait=True, timeout=30)
        mesh.load(name, model)
        assert model.var.tolist() == [variance] * 4


def test_what_a_model_declares_as_f32_is_not_cast(mirrored):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "moe_intermediate_size": 8, "q_lora_rank": 4}
    experts = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "kv_lora_rank": 4}
    layers = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 1, "num_key_value_heads": 1}
    trainer = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes, **experts, **layers))
    biases = trainer.model.layers[0].mlp.gate.e_score_correction_bias.copy_(7 + torch.arange(8) / 300)
    for _ in range(2):
        loaded = causal(mirrored(trainer, dtype="bf16"))
        assert loaded.dtype == torch.bfloat16
        assert torch.equal(loaded.model.layers[0].mlp.gate.e_score_correction_bias, biases)


def test_weights_that_cannot_travel_are_not_dropped(mesh, name):
    class Keeps(nn.Linear):
        def get_extra_state(self):
            return {"table": torch.ones(3)}

    packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    for weights in (packed, Keeps(2, 2), Keeps(2, 2).state_dict()):
        with pytest.raises(weightsync.BadTensorError, match="weights inside"):
            mesh.publish(name, weights)


def test_the_empty_weights_that_zero_3_leaves_are_refused(mesh, name):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[0].weight.data = torch.empty(0)
    for weights in (model, model.state_dict(), model.named_parameters()):
        with pytest.raises(weightsync.BadTensorError, match="ZeRO-3"):
            mesh.publish(name, weights)


@pytest.mark.parametrize("form", [dict, iter])
@pytest.mark.parametrize("partial", [False, True])
def test_the_names_in_memory_of_fused_experts_are_converted(mesh, name, form, partial):
    trainer, served = causal(FOLDERS / "moe-1"), causal(FOLDERS / "moe-1")
    mesh.publish(name, trainer)
    mesh.publish(name, form(shake(trainer).named_parameters()), partial=partial)
    mesh.load(name, served)
    assert same(trainer, served)


def test_a_quantised_weight_is_not_written_without_its_scales(mesh, name):
    plain = {"a.weight": torch.rand(4, 4).bfloat16()}
    scaled = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.tensor([0.01])}
    for sent, got in ((plain, scaled), (scaled, plain), (plain | {"a.weight_scale_inv": torch.ones(1)}, scaled)):
        mesh.publish(name, sent, new_layout=True)
        with pytest.raises(weightsync.LayoutMismatchError, match="scales"):
            mesh.load(name, got, partial=True)
    assert scaled["a.weight"].float().eq(1).all()


def test_an_adapter_from_a_folder_loads_whatever_its_labels_say(mesh, mirrored, name, tmp_path):
    folder = shutil.copytree(FOLDERS / "lora-adapter", tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    older = {key: config[key] for key in ("peft_type", "r", "lora_alpha", "target_modules")}
    (folder / "adapter_config.json").write_text(json.dumps(older | {"base_model_name_or_path": "/elsewhere"}))
    mirrored(folder)
    mesh.load(name, served := lora(lora_alpha=8, init_lora_weights="gaussian"))
    assert same(served, adapted(FOLDERS / "lora-adapter"))
