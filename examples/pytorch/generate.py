"""Generates text from each version of the model that train.py publishes. It downloads no weights of its own."""

import argparse
import json

import torch
from digest import digest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import weightsync

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="the data folder of this process's daemon")
    parser.add_argument("--prompt", default="A function is")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(arguments.prompt, return_tensors="pt")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).to(torch.bfloat16).eval()

    follower = weightsync.connect(arguments.dir).follow("policy", model)
    while True:
        with follower.read() as version:
            tokens = model.generate(**prompt, max_new_tokens=10, pad_token_id=tokenizer.eos_token_id)
            report = {"seq": version.seq, "digest": digest(model.state_dict()), "text": tokenizer.decode(tokens[0])}
        print(json.dumps(report), flush=True)
        follower.wait_for(version.seq + 1)


if __name__ == "__main__":
    main()
