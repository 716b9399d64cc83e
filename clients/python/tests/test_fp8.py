"""Each test runs in host memory, through the code for devices on the CPU, and on CUDA where there is one."""

import json
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import weightsync

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.integrations.finegrained_fp8 import Fp8Quantize  # noqa: E402
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer  # noqa: E402

from weightsync._tensors import torch as slots  # noqa: E402

IDS = torch.tensor([[1, 5, 9, 2, 7, 3, 11, 4]])
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["host", "device", *["cuda"] * torch.cuda.is_available()])
def device(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr(slots, "HOST_DEVICE", None)
    return "cuda" if request.param == "cuda" else "cpu"


def build(kind="Llama", **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES | {"num_attention_heads": 2} | settings)
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def stored(mesh, name):
    with closing(mesh.updates(name)) as updates:
        return next(updates)[1]


def coded(tensors):
    return {name for name, tensor in tensors.items() if tensor.dtype == FP8}


def bits(tensors):
    return {
        name: (each.dtype, bytes(each.cpu().reshape(-1).view(torch.uint8).numpy())) for name, each in tensors.items()
    }


def by_transformers(name, weight):
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    return Fp8Quantize(quantizer).convert({name: [weight.detach()]})


def in_fp8(folder, model):
    """As on a GPU. Elsewhere Transformers would dequantise it."""
    with patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True, device_map=model.device)
    assert not any(report.values()), report
    return loaded


def check_loads(folder, model):
    """The mirror computes what the model does, and a loader that keeps FP8 expects codes just where they are."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    loaded, report = type(model).from_pretrained(folder, config=config, output_loading_info=True)
    assert not any(report.values()), report
    ours, theirs = (each(IDS.to(each.device)).logits.float().cpu() for each in (model, loaded))
    assert 0 < (ours - theirs).norm() < 0.1 * ours.norm()
    return {name.rpartition(".")[0] for name in coded(in_fp8(folder, model).state_dict())}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_codes_and_scales_are_those_of_transformers(mesh, name, device, dtype):
    torch.manual_seed(0)
    # Pieces end in the middle of its rows and blocks.
    large = torch.randn(1024, 2176) * torch.logspace(-6, 2, 2176)
    large[:128, :128] = 0
    weights = {"a.up_proj.weight": large, "b.weight": torch.randn(256, 128).T}
    spared = {"embed_tokens.weight": torch.randn(128, 128), "a.gate.weight": torch.randn(128, 128)}
    weights, spared = ({name: each.to(device, dtype) for name, each in them.items()} for them in (weights, spared))
    for _ in range(2):
        mesh.publish(name, weights | spared, quantize="fp8")
        expected = {name: each.bfloat16() for name, each in spared.items()}
        for each in weights.items():
            expected |= by_transformers(*each)
        assert bits(stored(mesh, name)) == bits(expected)
        weights["a.up_proj.weight"][::37] *= 1.05
    for bad in (torch.nan, torch.inf):
        weights["b.weight"][3, 3] = bad
        with pytest.raises(weightsync.NonFiniteError, match=r"b\.weight"):
            mesh.publish(name, weights | spared, quantize="fp8")


def test_the_mirror_loads_and_small_steps_stay_small(mesh, name, mirrored, device):
    model = build(tie_word_embeddings=True).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    rollout = in_fp8(mirrored(model, quantize="fp8"), model)
    follower = mesh.follow(name, rollout, may_differ=["rms_norm_eps"])
    for _ in range(3):
        ids = torch.randint(256, (4, 32), device=device)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        version = mesh.async_publish(name, model, quantize="fp8").result()
        assert version.changed_elements and version.bytes < 0.03 * version.model_bytes
    model.config.rms_norm_eps *= 2
    folder = mirrored(model, quantize="fp8")
    config, tensors = json.loads((folder / "config.json").read_text()), stored(mesh, name)
    assert (config["dtype"], config["rms_norm_eps"]) == ("bfloat16", model.config.rms_norm_eps)
    assert check_loads(folder, model) == {each.removesuffix(".weight") for each in coded(tensors)}
    assert coded(tensors) == {each for each in model.state_dict() if "_proj" in each}

    with follower.read(30, max_lag=0):
        assert bits(rollout.state_dict()) == bits(tensors)
    with pytest.raises(weightsync.LayoutMismatchError):
        mesh.load(name, model)
    with pytest.raises(weightsync.LayoutMismatchError):
        mesh.publish(name, model)


@pytest.mark.parametrize("form", ["module", "pairs"])
def test_experts_are_quantised_and_routers_spared(mesh, name, mirrored, form):
    model = build("Mixtral", num_key_value_heads=2, num_local_experts=2, tie_word_embeddings=True)
    mirrored(model)
    for options in ({"new_layout": True}, {}):
        folder = mirrored(model if form == "module" else model.named_parameters(), quantize="fp8", **options)
    tensors = stored(mesh, name)
    assert len(coded(tensors)) == 2 * (4 + 2 * 3)
    assert {each.split(".", 3)[3] for each in check_loads(folder, model)} == {
        "mlp.experts",
        *(f"self_attn.{each}_proj" for each in "qkvo"),
    }


def test_what_does_not_fit_is_spared_by_name_with_the_layers_that_loaders_fuse(mesh, name, mirrored):
    model = build(num_key_value_heads=1)
    model.config.architectures = [type(model).__name__]
    files = {"config.json": model.config.to_json_string().encode()}
    with pytest.warns(weightsync.WeightSyncWarning, match=r"layers\.0\.self_attn\.k_proj\.weight"):
        folder = mirrored(model.state_dict(), quantize="fp8", unquantized=["*.1.mlp.up_proj.*"], files=files)
    layers = ["0.self_attn.o", "0.mlp.gate", "0.mlp.up", "0.mlp.down", "1.self_attn.o", "1.mlp.down"]
    assert check_loads(folder, model) == {f"model.layers.{each}_proj" for each in layers}
    assert coded(stored(mesh, name)) == {f"model.layers.{each}_proj.weight" for each in layers}
    with pytest.raises(weightsync.LayoutMismatchError, match="down_proj"):
        mesh.publish(name, model, quantize="fp8", unquantized="*.down_proj.*")


def test_what_cannot_be_quantised_is_refused(mesh, name):
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=128, n_embd=128, n_layer=1, n_head=2))
    for model, options, cause in [
        (build(hidden_size=192), {}, "q_proj.weight.*blocks of 128"),
        (gpt2, {}, "No linear layer"),
        (build(), {"unquantized": "lm_head"}, "No tensor matches"),
        (build(), {"quantize": "int8"}, "'fp8' or None"),
        (build().state_dict(), {"files": {"config.json": b'{"model_type": "x"}'}}, "Publish the module itself"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mesh.publish(name, model, **{"quantize": "fp8"} | options)
    assert name not in mesh.status()["models"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It measures a device's memory.")
def test_the_device_holds_no_second_copy(mesh, name):
    weights = {f"{at}.weight": torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda") for at in range(24)}
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        mesh.publish(name, weights, quantize="fp8")
        weights["3.weight"][::100] *= 1.1
    assert torch.cuda.max_memory_allocated() - before < 1.25 * 2**30
    assert torch.cuda.memory_allocated() - before < 2**24
    mesh.delete(name)
