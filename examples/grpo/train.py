"""Teaches a model to answer briefly, by asynchronous GRPO. Its rollouts come from whichever servers follow "policy"."""

import argparse
import signal
import sys
from typing import Any

import on_cpu
import torch
from datasets import Dataset
from trl import AsyncGRPOConfig

from weightsync.trl import AsyncGRPOTrainer, WeightTransfer

THINGS = ["a comet", "a violin", "a glacier", "an otter", "a compiler", "a harbour", "a recipe", "a volcano"]


def brevity(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [-len(messages[0]["content"]) / 100 for messages in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    given = parser.parse_args()
    # So that TRL ends its rollout process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    if not torch.cuda.is_available():
        on_cpu.install()

    config = AsyncGRPOConfig(
        "run",
        vllm_server_base_url=f"http://127.0.0.1:{given.port}",
        max_steps=given.steps,
        save_steps=2,
        save_only_model=True,
        num_generations=4,
        max_concurrent_rollouts=4,
        max_completion_length=8,
        token_budget=96,
        max_staleness=2,
        bf16=torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"What is {each}?"}] for each in THINGS]})
    transfer = WeightTransfer("policy", dtype="bf16")
    trainer = AsyncGRPOTrainer(given.model, brevity, config, prompts, weight_transfer=transfer)
    trainer.train(resume_from_checkpoint=given.resume)


if __name__ == "__main__":
    main()
