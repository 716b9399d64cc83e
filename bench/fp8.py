"""What an AdamW step costs with quantize="fp8", and how far the exported model's outputs are from the trainer's.

python bench/fp8.py [MODEL] [--steps 20] [--lr 1e-6] [--dtype float32]. It trains on this project's docs.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import weightsync

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-160m")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    text = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0].to(device)
    batches = ids[: 256 * (options.steps + 1)].view(-1, 2, 128)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    with weightsync.start(command=["node", str(ROOT / "dist/src/cli/main.js")]) as mesh:
        print(f"{mesh.publish('m', model, quantize='fp8').model_bytes / 1e6:.1f} MB in FP8")
        shares = []
        for batch in batches[1:]:
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            began = time.monotonic()
            version = mesh.publish("m", model, quantize="fp8")
            shares.append(version.bytes / version.model_bytes)
            print(f"version {version.seq}: {shares[-1]:.2%} in {time.monotonic() - began:.2f} s", flush=True)
        print(f"median {statistics.median(shares):.2%}, most {max(shares):.2%}")
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            mesh.export("m", f"{folder}/m")
            config = AutoConfig.from_pretrained(f"{folder}/m")
            config.quantization_config["dequantize"] = True
            loaded = AutoModelForCausalLM.from_pretrained(f"{folder}/m", config=config).to(device, torch.float32)
            ours, theirs = (each(batches[0], labels=batches[0]) for each in (model.float(), loaded))
            same = (ours.logits.argmax(-1) == theirs.logits.argmax(-1)).float().mean()
            print(f"loss {ours.loss:.3f}, and {theirs.loss:.3f} in FP8; the same next token in {same:.1%}")


if __name__ == "__main__":
    main()
