"""Checks the checkpoint readers and writers against PyTorch. Run `npm run build` first.

python bench/real_checkpoints.py models   four published models, as downloaded and as saved by torch.save
python bench/real_checkpoints.py large    5 GiB with one tensor of 2.5 GiB; needs 11 GiB of disk and 12 GiB of memory
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

CONVERT = Path(__file__).parent.parent / "dist/bench/convert-checkpoint.js"
MODELS = [
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "timm/resnet18.a1_in1k",
    "sentence-transformers/all-MiniLM-L6-v2",
]
MAX_PEAK_MB = 500

Weights = dict[str, torch.Tensor]


def convert(source: Path, target: Path, *options: str) -> dict[str, Any]:
    command = ["node", str(CONVERT), str(source), str(target), *options]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def check(label: str, source: Path, expected: Weights, scratch: Path) -> dict[str, Any]:
    """Converts to safetensors, and compares what Python's safetensors reads from that, bit for bit."""
    target = scratch / "out.safetensors"
    result = convert(source, target)
    actual = load_file(target)
    assert actual.keys() == expected.keys(), label
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), (label, name)
        assert torch.equal(bits(actual[name]), bits(tensor)), (label, name)
    target.unlink()
    print(f"{label}: {len(expected)} tensors equal", result, flush=True)
    return result


def load_model(name: str, snapshot: Path) -> torch.nn.Module:
    import timm
    import transformers

    if name.startswith("timm/"):
        # Channels-last convolutions are saved as strided views.
        return timm.create_model(f"hf_hub:{name}", pretrained=True).to(memory_format=torch.channels_last)
    architecture = transformers.AutoConfig.from_pretrained(snapshot).architectures[0]
    return getattr(transformers, architecture).from_pretrained(snapshot)


def check_logits(model: Any, snapshot: Path, saved: Path, scratch: Path) -> None:
    import transformers

    convert(snapshot, scratch / "whole")
    convert(snapshot, scratch / "sharded")
    # The saved state dict has a tied head. Its shards must replace the single file that is there.
    convert(saved, scratch / "sharded", "100000000")
    for folder in (scratch / "whole", scratch / "sharded"):
        tokens = transformers.AutoTokenizer.from_pretrained(folder)("Weights move between peers", return_tensors="pt")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert torch.equal(loaded(**tokens).logits, model(**tokens).logits), folder.name
        assert loaded.lm_head.weight is loaded.transformer.wte.weight, folder.name
        print(f"{folder.name} folder, {len(list(folder.glob('*.safetensors')))} of weights: logits equal", flush=True)


def models(scratch: Path) -> None:
    saved = scratch / "saved.pt"
    for name in MODELS:
        snapshot = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]))
        check(f"{name}, cache snapshot", snapshot, load_file(snapshot / "model.safetensors"), scratch)
        model = load_model(name, snapshot)
        weights = model.state_dict()
        protocols = (2, 3, 4, 5) if name.startswith("timm/") else (2,)
        for protocol, zipped in [(2, False), *((protocol, True) for protocol in protocols)]:
            torch.save(weights, saved, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
            check(f"{name}, {'zip' if zipped else 'legacy'}, protocol {protocol}", saved, weights, scratch)
        if name.endswith("distilgpt2"):
            check_logits(model, snapshot, saved, scratch)


def large(scratch: Path) -> None:
    # Counting makes every word differ, so a byte from the wrong place is seen.
    words = torch.arange(5 * 2**28, dtype=torch.int32)
    weights = {f"part{index}": part.clone() for index, part in enumerate(words.split([5 * 2**27, *[2**27] * 5]))}
    del words
    for name, write in (("large.safetensors", save_file), ("large.pt", torch.save)):
        if name.endswith(".pt"):
            weights["part5"] = weights["part5"].view(2**13, 2**14).T
        write(weights, scratch / name)
        assert check(name, scratch / name, weights, scratch)["peakMB"] < MAX_PEAK_MB
        (scratch / name).unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["models", "large"])
    run = {"models": models, "large": large}[parser.parse_args().check]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        run(Path(folder))
