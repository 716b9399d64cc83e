"""Measures what a step costs a follower, against the size of the change and of the model.

It needs torch, safetensors, a running daemon that may be written to, and two steps from bench/make_steps.py.
"""

import argparse
import statistics
import time
import uuid
from pathlib import Path

import torch
from safetensors.torch import load_file

import weightsync

State = dict[str, torch.Tensor]


def thinned(before: State, after: State, every: int) -> State:
    """`before`, with one in `every` of the step's changes."""
    result = {name: tensor.clone() for name, tensor in before.items()}
    for name, tensor in result.items():
        new = after[name].view(-1)
        changed = (tensor.view(-1) != new).nonzero()[::every]
        tensor.view(-1)[changed] = new[changed]
    return result


def measure(mesh: weightsync.Mesh, before: State, after: State, shares: list[int], rounds: int) -> None:
    name = f"follow-cost-{uuid.uuid4().hex[:8]}"
    size = f"{mesh.publish(name, before).model_bytes / 2**20:.0f} MiB"
    held = {key: torch.ones_like(tensor) for key, tensor in before.items()}
    costs = []
    for _ in range(rounds):
        start = time.thread_time()
        mesh.load(name, held)
        costs.append(time.thread_time() - start)
    print(f"| {size} | the whole model, by load() | {statistics.median(costs) * 1000:.1f} ms |", flush=True)

    # The callback runs on the follower's thread, so its clock counts all of that thread's work and nothing else.
    clock: list[float] = []
    with mesh.follow(name, held, on_version=lambda _: clock.append(time.thread_time())):
        for every in shares:
            stepped, costs = thinned(before, after, every), []
            for state in (stepped, before) * (rounds // 2):
                version = mesh.publish(name, state, wait=True)
                costs.append(clock[-1] - clock[-2])
                if not all(torch.equal(held[key].view(torch.int16), state[key].view(torch.int16)) for key in state):
                    raise SystemExit(f"The follower differs at version {version.seq}.")
            print(f"| {size} | {version.changed_elements:,} | {statistics.median(costs) * 1000:.1f} ms |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=Path, help="a folder of bf16 steps")
    parser.add_argument("--dir", required=True, help="the data folder of a daemon, where two models are left")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    before, after = (load_file(arguments.steps / f"step-0{step}.safetensors") for step in (0, 1))
    frozen = {"frozen": torch.cat([tensor.view(-1) for tensor in before.values()] * 2)}
    print("| Model | Changed elements | Follower's CPU time |\n| --- | --- | --- |")
    with weightsync.connect(arguments.dir) as mesh:
        measure(mesh, before, after, [100, 10, 1], rounds=6)
        measure(mesh, before | frozen, after | frozen, [1], rounds=6)


if __name__ == "__main__":
    main()
