"""A member in Python, with torch tensors and a daemon of its own. bench/actions/member.ts has the calls."""

import os
import re
import socket
import struct
import zlib
from typing import Any

import torch
from agent import Agent, now
from safetensors import safe_open

import weightsync

MODEL = "policy"
CHANNEL = "stable"


def snake_case(name: str) -> str:
    return re.sub("[A-Z]", r"_\g<0>", name).lower()


def mapped(file: str) -> dict[str, torch.Tensor]:
    with safe_open(file, "pt") as checkpoint:
        return {name: checkpoint.get_tensor(name) for name in checkpoint.offset_keys()}


class Member(Agent):
    def __init__(self) -> None:
        self.taken: dict[str, torch.Tensor] = {}
        self.loaded: dict[str, torch.Tensor] = {}
        self.follower: weightsync.Follower | None = None

    def call(self, name: str, given: dict[str, Any]) -> dict[str, Any]:
        method, arguments = getattr(self, snake_case(name)), {snake_case(key): each for key, each in given.items()}
        began = now()
        value = method(**arguments)
        return {"ms": now() - began, "value": value}

    def start(self, dir: str, **settings: Any) -> int:
        """Gives the daemon's process id."""
        self.mesh = weightsync.start(dir, forget="all", **settings)
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(os.path.realpath(os.path.join(dir, "control.sock")))
            return int(struct.unpack("3i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])

    def stop(self) -> None:
        self.mesh.close()
        self.follower = None

    def invite(self) -> str:
        return self.mesh.invite("learner")

    def take(self, file: str, base: int | None = None) -> None:
        step = mapped(file)
        self.taken = self.taken or {name: torch.empty_like(each) for name, each in step.items()}
        if base:
            self.mesh.load(MODEL, self.taken, at=base)
        for name, each in step.items():
            self.taken[name].copy_(each)

    def blank(self, file: str) -> None:
        self.loaded = self.loaded or {name: torch.empty_like(each) for name, each in mapped(file).items()}
        for each in self.loaded.values():
            each.zero_()

    def publish(self, file: str, wait_for: int | None = None) -> int:
        return self.mesh.publish(MODEL, self.taken, wait_for=wait_for).seq

    def reach(self, seq: int) -> None:
        self.follower = self.follower or self.mesh.follow(MODEL, self.loaded)
        self.follower.wait_for(seq)

    def load(self) -> None:
        self.mesh.load(MODEL, self.loaded)

    def export(self, path: str) -> None:
        self.mesh.export(MODEL, path)

    def rollback(self, version: int) -> int:
        return self.mesh.rollback(MODEL, version, wait_for=1).seq

    def promote(self, wait_for: int | None = None) -> None:
        self.mesh.promote(MODEL, CHANNEL, wait_for=wait_for)

    def set_quorum(self, quorum: int) -> None:
        self.mesh.set_policy(MODEL, quorum=quorum)

    def contribute(self, file: str, base: int) -> None:
        self.mesh.contribute(MODEL, self.taken, base=base, wait=True)

    def status(self) -> Any:
        return self.mesh.status()["models"].get(MODEL, {}).get("seq")

    def crc(self, loaded: bool = False) -> int:
        if not (loaded or self.follower):
            self.loaded = self.loaded or {name: torch.zeros_like(each) for name, each in self.taken.items()}
            self.load()
        crc = 0
        for each in self.loaded.values():
            crc = zlib.crc32(each.view(torch.uint8).numpy().data, crc)
        return crc


Member().serve()
