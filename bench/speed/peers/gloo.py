"""A torch.distributed broadcast on gloo, of all tensors as one flat buffer, straight into the follower's own."""

import os
from typing import Any

import torch
import torch.distributed as distributed
from agent import Peer, Reply, free_port, now


class Gloo(Peer):
    def join(self, ip: str, address: str, rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if ip == "127.0.0.1" else "wire"
        distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)

    def listen(self, ip: str, **_: Any) -> str:
        self.ip = ip
        self.address = f"tcp://{ip}:{free_port(ip)}"
        return self.address

    def accept(self) -> None:
        self.join(self.ip, self.address, 0)

    def connect(self, ip: str, address: str, file: str, **_: Any) -> None:
        self.load(file)
        self.join(ip, address, 1)

    def send(self) -> Reply:
        at = now()
        distributed.broadcast(torch.from_numpy(self.flat), src=0)
        return {"at": at}

    def receive(self) -> Reply:
        distributed.broadcast(torch.from_numpy(self.flat), src=0)
        return {"at": now()}


Gloo().serve()
