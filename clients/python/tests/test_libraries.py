"""Each copy is loaded with the library that saved its source, and must compute what the source does."""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import weightsync

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
diffusers = pytest.importorskip("diffusers")
sentence_transformers = pytest.importorskip("sentence_transformers")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.filterwarnings("error::weightsync.WeightSyncWarning")

FOLDERS = Path(__file__).resolve().parents[3] / "test/fixtures/folders"
IDS = torch.tensor([[1, 5, 9, 2, 7, 3, 11, 4]])


def causal(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options).eval()


def adapted(path, **options):
    return peft.PeftModel.from_pretrained(causal(FOLDERS / "lora-base"), path, **options).eval()


def unet(path, **options):
    return diffusers.UNet2DModel.from_pretrained(path, **options)


def pipeline(path, **options):
    return diffusers.DiffusionPipeline.from_pretrained(path, **options)


def sentence(path):
    return sentence_transformers.SentenceTransformer(str(path), device="cpu")


def modules_of(model):
    return [model.unet] if isinstance(model, diffusers.DiffusionPipeline) else [model]


@torch.no_grad()
def outputs(model):
    if isinstance(model, diffusers.DiffusionPipeline):
        model.set_progress_bar_config(disable=True)
        return torch.from_numpy(model(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images)
    if isinstance(model, diffusers.UNet2DModel):
        size = model.config.sample_size
        noise = torch.randn(1, model.config.in_channels, size, size, generator=torch.manual_seed(0))
        return model(noise.to(model.dtype), 3).sample
    if isinstance(model, sentence_transformers.SentenceTransformer):
        return model.encode(["a b c", "hello"], convert_to_tensor=True)
    return model(IDS).logits


def same(a, b):
    return torch.equal(outputs(a), outputs(b))


@torch.no_grad()
def train(model):
    """Changes three elements of every parameter that would be trained, and returns how many it changed."""
    changed = 0
    is_adapter = hasattr(model, "peft_config")
    for module in modules_of(model):
        for name, parameter in module.named_parameters():
            if not is_adapter or ".default" in name:
                places = torch.randperm(parameter.numel())[:3]
                parameter.view(-1)[places] += 0.25
                changed += len(places)
    return changed


def tree(folder):
    paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(re.sub(r"-v[0-9a-f]{12}", "", path) for path in paths)


CASES = {
    "lora-adapter": adapted,
    "diffusers-pipeline/unet": unet,
    "diffusers-pipeline": pipeline,
    "sentence-dense": sentence,
    "extra-heads": causal,
    "moe-1": causal,
    "tied": causal,
}


@pytest.mark.parametrize("folder", CASES)
def test_a_folder_then_its_object_then_a_contribution(folder, owner, mesh, remote, mirrored, name, tmp_path):
    load, source = CASES[folder], FOLDERS / folder
    trainer, served = load(source), load(source)
    train(served)
    assert not same(trainer, served)
    mirror = mirrored(source)
    owner.cli("export", name, tmp_path / "export")
    assert tree(mirror) == tree(tmp_path / "export") == tree(source)
    follower = remote.follow(name, served)
    assert all(same(trainer, each) for each in (served, load(mirror), load(tmp_path / "export")))

    changed = train(trainer)
    mirror = mirrored(trainer)
    assert follower.version.changed_elements == changed
    assert set(tree(mirror)) >= set(tree(source))
    assert same(trainer, served) and same(trainer, load(mirror))

    owner.cli("round", name, "--quorum", "1")
    base = remote.load(name, trainer)
    train(trainer)
    follower.wait_for(remote.contribute(name, trainer, base=base, wait=True, timeout=60).version, timeout=60)
    assert same(trainer, served)


@pytest.mark.parametrize("folder", CASES)
def test_an_object_then_its_folder(folder, remote, mirrored, name):
    load, source = CASES[folder], FOLDERS / folder
    trainer, served = load(source), load(source)
    train(trainer)
    mirror = mirrored(trainer)
    remote.follow(name, served)
    assert same(trainer, served) and same(trainer, load(mirror))
    mirror = mirrored(source)
    assert same(load(source), served) and same(load(source), load(mirror))


def test_extra_heads_arrive_and_only_those_who_ask_are_given_them(mesh, mirrored, name):
    source = FOLDERS / "extra-heads"
    mirror = mirrored(source)
    assert (mirror / "sparse_linear.pt").read_bytes() == (source / "sparse_linear.pt").read_bytes()
    head = safetensors.load_file(source / "value_head.safetensors")
    torch.testing.assert_close(safetensors.load_file(mirror / "value_head.safetensors"), head, rtol=0, atol=0)
    assert set(next(mesh.updates(name))[1]) == set(safetensors.load_file(source / "model.safetensors"))
    assert "sparse_linear.pt::" in next(mesh.updates(name, tree=True))[1]
    got = {key: torch.zeros_like(value) for key, value in head.items()}
    mesh.load(name, got)
    torch.testing.assert_close(got, head, rtol=0, atol=0)


def test_variants_and_shards_keep_their_paths_and_stay_current(mirrored, tmp_path):
    trainer = unet(FOLDERS / "diffusers-pipeline/unet")
    trainer.save_pretrained(tmp_path, max_shard_size="4KB")
    copy.deepcopy(trainer).half().save_pretrained(tmp_path, variant="fp16", max_shard_size="4KB")
    assert len(tree(tmp_path)) > 6
    for source in (tmp_path, trainer):
        mirror = mirrored(source)
        assert tree(mirror) == tree(tmp_path)
        assert same(trainer, unet(mirror))
        assert same(copy.deepcopy(trainer).half().float(), unet(mirror, variant="fp16").float())
        train(trainer)


def test_a_part_follows_its_pipeline_and_twins_must_be_told_apart(mesh, mirrored, name, tmp_path):
    first, second, served = (unet(FOLDERS / "diffusers-pipeline/unet") for _ in range(3))
    train(first), train(second)
    first.save_pretrained(tmp_path / "unet")
    mirrored(tmp_path)
    mesh.load(name, served)
    assert same(first, served)
    second.save_pretrained(tmp_path / "unet_ema")
    mirrored(tmp_path)
    with pytest.raises(weightsync.BadArgumentError, match="subfolder="):
        mesh.load(name, served)
    mesh.load(name, served, subfolder="unet_ema")
    assert same(second, served)


def test_experts_follow_and_no_error_advises_leaving_them_stale(remote, mirrored, name):
    served = causal(FOLDERS / "moe-1")
    mirrored(FOLDERS / "moe-1")
    remote.follow(name, served)
    mirrored(FOLDERS / "moe-2")
    assert same(served, causal(FOLDERS / "moe-2")) and not same(served, causal(FOLDERS / "moe-1"))
    with pytest.raises(weightsync.LayoutMismatchError, match="give the module itself") as refusal:
        remote.follow(name, served.state_dict())
    assert "partial" not in str(refusal.value)
    with pytest.warns(weightsync.WeightSyncWarning, match="experts"):
        assert any("experts" in each for each in remote.load(name, served.state_dict(), partial=True).unwritten)


class Rearranged(transformers.LlamaForCausalLM):
    """On disk, its keys are permuted under their own name, and two of its matrices are one."""


def test_tensors_that_are_permuted_or_split_on_loading(remote, mirrored, name, tmp_path):
    loading = transformers.core_model_loading
    mapping = [
        loading.WeightConverter("k_proj.weight", "k_proj.weight", [loading.Interleave()]),
        loading.WeightConverter("both.weight", ["gate_proj.weight", "up_proj.weight"], [loading.Chunk(dim=0)]),
    ]
    conversions = pytest.importorskip("transformers.conversion_mapping")
    conversions.register_checkpoint_conversion_mapping("Rearranged", mapping, overwrite=True)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
    )
    trainer, served = Rearranged(config).eval(), Rearranged(config).eval()
    trainer.save_pretrained(tmp_path)
    saved = safetensors.load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.both.weight" in saved
    assert not torch.equal(
        saved["model.layers.0.self_attn.k_proj.weight"], trainer.model.layers[0].self_attn.k_proj.weight
    )
    mirrored(tmp_path)
    follower = remote.follow(name, served)
    assert same(trainer, served)
    changed = train(trainer)
    assert same(trainer, Rearranged.from_pretrained(mirrored(trainer))) and same(trainer, served)
    assert follower.version.changed_elements == changed


def test_a_model_of_another_depth_is_refused(mesh, mirrored, name):
    mirrored(FOLDERS / "tied")
    config = transformers.AutoConfig.from_pretrained(FOLDERS / "tied")
    for depth in (config.num_hidden_layers - 1, config.num_hidden_layers + 1):
        other = transformers.AutoConfig.from_pretrained(FOLDERS / "tied", num_hidden_layers=depth, layer_types=None)
        with pytest.raises(weightsync.LayoutMismatchError):
            mesh.load(name, transformers.AutoModelForCausalLM.from_config(other))


def test_a_base_model_follows_a_folder_with_a_head(mesh, mirrored, name):
    mirrored(FOLDERS / "moe-2")
    served = transformers.AutoModel.from_pretrained(FOLDERS / "moe-1")
    with pytest.warns(weightsync.WeightSyncWarning, match="lm_head"):
        assert mesh.load(name, served).unused == ["lm_head.weight"]
    assert torch.equal(served(IDS)[0], causal(FOLDERS / "moe-2").model(IDS)[0])
    with pytest.warns(weightsync.WeightSyncWarning, match="lm_head"):
        mirror = mirrored(served)
    assert (mirror / "config.json").read_bytes() == (FOLDERS / "moe-2/config.json").read_bytes()


@pytest.mark.parametrize("cloned", [False, True])
def test_the_state_dict_of_a_tied_model_follows_its_file(cloned, owner, mesh, mirrored, name):
    trainer = causal(FOLDERS / "tied")
    mirrored(FOLDERS / "tied")
    owner.cli("round", name, "--quorum", "1")

    def trained():
        train(trainer)
        return {key: value.clone() if cloned else value for key, value in trainer.state_dict().items()}

    base = mesh.load(name, trainer)
    assert mesh.contribute(name, trained(), base=base, wait=True, timeout=60).status == "merged"
    assert same(trainer, causal(mirrored(trained())))


def test_a_file_of_compiled_layers_loads_from_the_mirror(mirrored):
    state = torch.load(FOLDERS / "compiled-layers/pytorch_model.bin")
    trainer = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(FOLDERS / "compiled-layers")
    ).eval()
    trainer.load_state_dict({key.replace("_orig_mod.", ""): value for key, value in state.items()})
    mirrored(FOLDERS / "compiled-layers", "--keep-prefixes")
    assert same(trainer, causal(mirrored(FOLDERS / "compiled-layers")))
    assert same(trainer, causal(mirrored(FOLDERS / "compiled-layers", "--new-layout")))


@pytest.fixture
def wrap(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped(model):
        layers = model.get_decoder().layers
        layers[0] = checkpoint_wrapper(torch.compile(layers[0], backend="eager"))
        layers[0].self_attn.q_proj.requires_grad_()
        return torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    yield wrapped
    torch.distributed.destroy_process_group()


def test_wrappers_are_seen_through_on_both_sides(wrap, remote, mirrored, name):
    served = causal(FOLDERS / "moe-1")
    mirror = mirrored(wrap(causal(FOLDERS / "moe-2")))
    remote.load(name, wrap(served))
    assert same(causal(FOLDERS / "moe-2"), causal(mirror))
    with torch.compiler.set_stance("force_eager"):
        assert same(causal(FOLDERS / "moe-2"), served)


def test_a_wrapped_dict_keeps_its_names_and_modules_go_on_under_them(wrap, mesh, mirrored, name):
    trainer, served = wrap(causal(FOLDERS / "moe-2")), causal(FOLDERS / "moe-1")
    with pytest.warns(weightsync.WeightSyncWarning, match="prefix"):
        mirrored(trainer.state_dict())
    assert list(next(mesh.updates(name))[1]) == list(trainer.state_dict())
    mesh.load(name, served)
    assert same(served, causal(FOLDERS / "moe-2"))
    changed = train(trainer)
    with pytest.warns(weightsync.WeightSyncWarning, match="new_layout=True"):
        assert mesh.publish(name, trainer).changed_elements == changed
    mesh.load(name, served)
    assert same(served, causal(mirrored(trainer, new_layout=True)))


def test_a_compiled_adapter(remote, mirrored, name):
    trainer, served = adapted(FOLDERS / "lora-adapter", is_trainable=True), adapted(FOLDERS / "lora-adapter")
    train(trainer)
    expected = outputs(trainer)
    for model in (trainer, served):
        layers = model.get_decoder().layers
        layers[0] = torch.compile(layers[0], backend="eager")
    mirror = mirrored(torch.compile(trainer, backend="eager"))
    remote.load(name, served)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(expected, outputs(served)) and torch.equal(expected, outputs(adapted(mirror)))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], use_dora=True, task_type="CAUSAL_LM"),
        peft.IA3Config(task_type="CAUSAL_LM"),
    ],
)
def test_other_adapters(config, remote, mirrored, name):
    trainer = peft.get_peft_model(causal(FOLDERS / "lora-base"), config).eval()
    served = adapted(mirrored(trainer))
    remote.follow(name, served)
    train(trainer)
    assert same(trainer, adapted(mirrored(trainer))) and same(trainer, served)


def test_an_adapter_that_would_not_be_the_whole_change_is_refused(mesh, mirrored, name):
    model = adapted(FOLDERS / "lora-adapter")
    mirrored(FOLDERS / "lora-adapter")
    model.get_input_embeddings().requires_grad_()
    with pytest.raises(weightsync.LayoutMismatchError, match="would not travel"):
        mesh.publish(name, model)
    model.merge_adapter()
    with pytest.raises(weightsync.BadTensorError, match="unmerge_adapter"):
        mesh.load(name, model)


def test_an_adapter_of_another_scaling_is_refused(mesh, remote, mirrored, name):
    served, trainer = adapted(FOLDERS / "lora-adapter"), adapted(FOLDERS / "lora-adapter")
    mirrored(trainer)
    follower = remote.follow(name, served)
    trainer.peft_config["default"].lora_alpha *= 2
    with pytest.raises(weightsync.LayoutMismatchError, match="lora_alpha"):
        follower.wait_for(mesh.publish(name, trainer), timeout=30)
    assert remote.load(name, served, at=1).seq == follower.version.seq == 1


def test_a_tokenizer_and_a_cast_reach_the_mirror(mirrored):
    trainer = causal(FOLDERS / "tied")
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDERS / "sentence-dense")
    mirrored(trainer, tokenizer=tokenizer, dtype="bf16")
    mirror = mirrored(trainer, dtype="bf16")
    assert transformers.AutoTokenizer.from_pretrained(mirror)("a b").input_ids == tokenizer("a b").input_ids
    assert json.loads((mirror / "config.json").read_text())["dtype"] == "bfloat16"
    assert same(causal(mirror), causal(FOLDERS / "tied", dtype=torch.bfloat16))


def test_a_newer_file_in_the_older_format_can_be_chosen(mirrored, tmp_path):
    folder = Path(shutil.copytree(FOLDERS / "tied", tmp_path / "model"))
    trainer = causal(folder)
    train(trainer)
    torch.save(trainer.state_dict(), folder / "pytorch_model.bin")
    assert same(causal(folder), causal(mirrored(folder)))
    assert same(trainer, causal(mirrored(folder, "--exclude", "model.safetensors")))


def test_a_gguf_file_arrives_byte_for_byte_and_then_as_a_delta(owner, mirrored, name, tmp_path):
    gguf = pytest.importorskip("gguf")
    weights = np.random.default_rng(0).normal(size=(512, 1024)).astype(np.float16)
    for file, title in (("first.gguf", "a"), ("second.gguf", "a longer name moves all the tensors" * 3)):
        weights[3, :40] += 1
        writer = gguf.GGUFWriter(tmp_path / file, "llama")
        writer.add_name(title)
        writer.add_tensor("w", weights)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
        mirror = mirrored(tmp_path / file)
        assert tree(mirror) == [file] and (mirror / file).read_bytes() == (tmp_path / file).read_bytes()
        assert np.array_equal(gguf.GGUFReader(mirror / file).tensors[0].data, weights)
    assert owner.cli("log", name)["versions"][0]["bytes"] < 2000
