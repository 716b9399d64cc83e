"""A trainer or a follower with a real Transformers module. The systems take turns between the same two processes."""

import os
import queue
import socket
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
import xxhash
import zstandard
from agent import Agent, Bytes, Reply, free_port, now
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import weightsync

HEADER = struct.Struct("<QQ")


def bytes_of(module: torch.nn.Module) -> list[Bytes]:
    """Views of its parameters."""
    return [each.detach().view(-1).view(torch.uint8).numpy() for each in module.parameters()]


class WeightSync:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.arrivals: queue.Queue[float] = queue.Queue()

    def listen(self, dir: str, **_: Any) -> None:
        self.mesh = weightsync.connect(dir)
        self.mesh.publish("bench", self.module)

    def accept(self) -> None:
        pass

    def connect(self, dir: str, **_: Any) -> None:
        self.mesh = weightsync.connect(dir)
        self.follower = self.mesh.follow("bench", self.module, on_version=lambda _: self.arrivals.put(now()))
        self.arrivals.get()

    def send(self, background: bool = False) -> Reply:
        at = now()
        result: Any = (self.mesh.async_publish if background else self.mesh.publish)("bench", self.module)
        blocked = now() - at
        return {"at": at, "publishMs": blocked, "bytes": (result.result() if background else result).bytes}

    def receive(self) -> Reply:
        return {"at": self.arrivals.get()}


class XorZstd:
    """XOR with the last step, zstd level 1, and XXH3 of the result; tensor by tensor over plain TCP."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.tensors = bytes_of(module)

    def listen(self, ip: str, **_: Any) -> Any:
        self.previous = [each.copy() for each in self.tensors]
        self.server = socket.create_server((ip, 0))
        return self.server.getsockname()

    def accept(self) -> None:
        self.socket = self.server.accept()[0]
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connect(self, address: list[Any], **_: Any) -> None:
        self.stream = socket.create_connection((address[0], address[1])).makefile("rb")

    def send(self) -> Reply:
        reply = {"at": now(), "bytes": 0}
        compressor = zstandard.ZstdCompressor(level=1)
        for old, new in zip(self.previous, self.tensors, strict=True):
            delta = compressor.compress(np.bitwise_xor(old, new, out=old).data)
            self.socket.sendall(HEADER.pack(len(delta), xxhash.xxh3_64_intdigest(new.data)))
            self.socket.sendall(delta)
            reply["bytes"] += HEADER.size + len(delta)
        # It keeps the step for next time only now, so that the follower does not wait for that.
        for old, new in zip(self.previous, self.tensors, strict=True):
            np.copyto(old, new)
        return reply | {"publishMs": now() - reply["at"]}

    def receive(self) -> Reply:
        decompressor = zstandard.ZstdDecompressor()
        for tensor in self.tensors:
            length, checksum = HEADER.unpack(self.stream.read(HEADER.size))
            tensor ^= np.frombuffer(decompressor.decompress(self.stream.read(length)), np.uint8)
            if xxhash.xxh3_64_intdigest(tensor.data) != checksum:
                raise ValueError("A tensor has the wrong checksum.")
        return {"at": now()}


class Gloo:
    """A broadcast of each parameter, all in flight at once, straight into the follower's own."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.tensors = [torch.from_numpy(each) for each in bytes_of(module)]

    def join(self, ip: str, address: str, rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if ip == "127.0.0.1" else "wire"
        distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)

    def listen(self, ip: str, **_: Any) -> str:
        self.ip, self.address = ip, f"tcp://{ip}:{free_port(ip)}"
        return self.address

    def accept(self) -> None:
        self.join(self.ip, self.address, 0)

    def connect(self, ip: str, address: str, **_: Any) -> None:
        self.join(ip, address, 1)

    def send(self) -> Reply:
        at = now()
        return {"at": at, "publishMs": self.receive()["at"] - at}

    def receive(self) -> Reply:
        for work in [distributed.broadcast(each, src=0, async_op=True) for each in self.tensors]:
            work.wait()
        return {"at": now()}


class Modules(Agent):
    def build(self, file: str, tiles: int) -> None:
        """More than one tile makes a larger model, of separate copies."""
        config = AutoConfig.from_pretrained(Path(file).parent)
        dtype = next(iter(load_file(file).values())).dtype
        with torch.device("meta"):
            self.tiles = [AutoModelForCausalLM.from_config(config, dtype=dtype) for _ in range(tiles)]
        for tile in self.tiles:
            tile.to_empty(device="cpu").tie_weights()
        self.module = self.tiles[0] if tiles == 1 else torch.nn.ModuleList(self.tiles)
        self.systems = {
            name: kind(self.module)
            for name, kind in {"weightsync": WeightSync, "xor-zstd": XorZstd, "gloo": Gloo}.items()
        }
        self.load(file)

    def load(self, file: str) -> None:
        """In place, as an optimizer writes."""
        step = load_file(file)
        for tile in self.tiles:
            tile.load_state_dict(step, strict=False)

    def system(self, name: str, method: str, **arguments: Any) -> Any:
        return getattr(self.systems[name], method)(**arguments)

    def copy(self) -> Reply:
        """One plain copy of the model, on one thread, into memory that has been written before."""
        tensors = bytes_of(self.module)
        targets = self.systems["xor-zstd"].previous
        at = now()
        for target, tensor in zip(targets, tensors, strict=True):
            np.copyto(target, tensor)
        return {"copyMs": now() - at}

    def check(self) -> Reply:
        crc = 0
        for tensor in bytes_of(self.module):
            crc = zlib.crc32(tensor.data, crc)
        return {"crc": crc}


Modules().serve()
