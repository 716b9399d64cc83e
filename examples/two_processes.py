"""A trainer and a follower, in two processes with a daemon each. It needs only `pip install ./clients/python`."""

import multiprocessing
from multiprocessing.synchronize import Event

import numpy as np

import weightsync


def follow(ticket: str, finished: Event) -> None:
    weights: dict[str, np.ndarray] = {}

    def show(version: weightsync.Version) -> None:
        print(f"follower: step {version.step}, sum {weights['weight'].sum():.4f}", flush=True)

    with weightsync.start(join=ticket, min_clients=1) as mesh, mesh.follow("policy", weights, on_version=show):
        finished.wait()


def train() -> None:
    random = np.random.default_rng(0)
    weights = {"weight": random.standard_normal((1000, 1000), np.float32)}
    spawn = multiprocessing.get_context("spawn")
    finished = spawn.Event()
    with weightsync.start() as mesh:
        follower = spawn.Process(target=follow, args=[mesh.invite(), finished], daemon=True)
        follower.start()
        for step in range(5):
            weights["weight"][step] += random.standard_normal(1000, np.float32)
            version = mesh.publish("policy", weights, step=step, wait_for=1, timeout=60)
            print(f"trainer:  step {step}, sum {weights['weight'].sum():.4f}, {version.bytes:,} bytes", flush=True)
        finished.set()
        follower.join()


if __name__ == "__main__":
    train()
