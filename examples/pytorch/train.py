"""Fine-tunes distilgpt2 in f32 on Python's help topics, and publishes every step in bf16."""

import argparse
import json
from pydoc_data.topics import topics

import torch
from digest import digest
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightsync

MODEL = "distilbert/distilgpt2"
TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="the data folder of a writer's daemon")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=3e-6)
    parser.add_argument("--paced", action="store_true", help="wait for a line of input before each step")
    arguments = parser.parse_args()

    mesh = weightsync.connect(arguments.dir)
    torch.manual_seed(0)
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    model = AutoModelForCausalLM.from_pretrained(MODEL).float().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, fused=True)

    for step in range(1, arguments.steps + 1):
        if arguments.paced:
            input()
        batch = torch.stack([tokens[start : start + TOKENS] for start in torch.randint(len(tokens) - TOKENS, (2,))])
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        version = mesh.publish("policy", model.state_dict(), step=step, dtype="bf16", wait=True)

        sent = {
            name: each.bfloat16() if each.is_floating_point() else each for name, each in model.state_dict().items()
        }
        report = {"seq": version.seq, "digest": digest(sent), "loss": loss.item(), "bytes": version.bytes}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
