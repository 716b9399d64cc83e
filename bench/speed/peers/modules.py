"""A trainer or a follower with a torch module. The systems take turns between the same two processes."""

import os
import queue
import socket
import struct
import zlib
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from agent import Agent, Bytes, Reply, free_port, now
from workloads import RealSteps, SyntheticSteps, bits_of

import weightsync

MODEL = "policy"
HEADER = struct.Struct("<QQ")


def bytes_of(module: torch.nn.Module) -> list[Bytes]:
    """Views of its parameters."""
    return [each.view(torch.uint8).numpy() for each in bits_of(module)]


def finished() -> float:
    """The time at which the device has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return now()


class WeightSync:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.arrivals: queue.Queue[float] = queue.Queue()

    def listen(self, dir: str, options: dict[str, Any] | None = None, **_: Any) -> None:
        self.mesh = weightsync.connect(dir, **(options or {}))
        self.mesh.publish(MODEL, self.module)

    def accept(self) -> None:
        pass

    def connect(self, dir: str, follows: bool, **_: Any) -> None:
        self.mesh = weightsync.connect(dir)
        if follows:
            self.follower = self.mesh.follow(MODEL, self.module, on_version=lambda _: self.arrivals.put(finished()))
            self.arrivals.get()
        else:
            self.mesh.load(MODEL, self.module, timeout=600)

    def send(self, background: bool = False) -> Reply:
        at = now()
        result: Any = (self.mesh.async_publish if background else self.mesh.publish)(MODEL, self.module)
        # The trainer's next kernel would wait for what was left on its stream, but not for other streams.
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        blocked = now() - at
        return {"at": at, "publishMs": blocked, "bytes": (result.result() if background else result).bytes}

    def receive(self) -> Reply:
        return {"at": self.arrivals.get()}

    def round(self, base: int) -> Reply:
        at = now()
        self.mesh.contribute(MODEL, self.module, base=base, wait=True)
        if self.mesh.load(MODEL, self.module).seq != base + 1:
            raise ValueError("The merged version was not the one loaded.")
        return {"at": at, "done": now()}


class OverTcp:
    """A peer whose trainer keeps the last step, and sends what differs from it through one connection."""

    tensors: list[Any]
    keep: Any = staticmethod(torch.clone)

    def __init__(self, module: torch.nn.Module) -> None:
        self.tensors = bits_of(module)

    def listen(self, ip: str, **_: Any) -> Any:
        self.previous = [self.keep(each) for each in self.tensors]
        self.server = socket.create_server((ip, 0))
        return self.server.getsockname()

    def accept(self) -> None:
        self.socket = self.server.accept()[0]
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connect(self, address: list[Any], **_: Any) -> None:
        self.stream = socket.create_connection((address[0], address[1])).makefile("rb")


class Script(OverTcp):
    """Compares on the tensors' device, sends int32 positions and values, and scatters them. It checks nothing."""

    staging = torch.empty(0, dtype=torch.uint8)

    def room(self, tensor: torch.Tensor, count: int) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """Host memory, pinned for a GPU: all of it, and its parts for positions and for values."""
        size = count * (4 + tensor.itemsize)
        if len(self.staging) < size:
            self.staging = torch.empty(2 * size, dtype=torch.uint8, pin_memory=tensor.is_cuda)
        room = self.staging[:size]
        return room.numpy().data, room[: 4 * count].view(torch.int32), room[4 * count :].view(tensor.dtype)

    def send(self) -> Reply:
        reply = {"at": now(), "bytes": 0}
        for old, new in zip(self.previous, self.tensors, strict=True):
            changed = new.ne(old).nonzero().view(-1)
            self.socket.sendall(HEADER.pack(len(changed), 0))
            if len(changed):
                found = new[changed]
                data, positions, values = self.room(new, len(changed))
                positions.copy_(changed.int())
                values.copy_(found)
                self.socket.sendall(data)
                old[changed] = found
                reply["bytes"] += len(data)
        return reply | {"publishMs": finished() - reply["at"]}

    def receive(self) -> Reply:
        for tensor in self.tensors:
            if count := HEADER.unpack(self.stream.read(HEADER.size))[0]:
                data, positions, values = self.room(tensor, count)
                self.stream.readinto(data)
                tensor[positions.to(tensor.device)] = values.to(tensor.device)
        return {"at": finished()}


class XorZstd(OverTcp):
    """XOR with the last step, zstd level 1, and XXH3 of the result; tensor by tensor."""

    keep = staticmethod(np.copy)

    def __init__(self, module: torch.nn.Module) -> None:
        import xxhash
        import zstandard

        self.tensors, self.digest, self.zstd = bytes_of(module), xxhash.xxh3_64_intdigest, zstandard

    def send(self) -> Reply:
        reply = {"at": now(), "bytes": 0}
        compressor = self.zstd.ZstdCompressor(level=1)
        for old, new in zip(self.previous, self.tensors, strict=True):
            delta = compressor.compress(np.bitwise_xor(old, new, out=old).data)
            self.socket.sendall(HEADER.pack(len(delta), self.digest(new.data)))
            self.socket.sendall(delta)
            reply["bytes"] += HEADER.size + len(delta)
        # It keeps the step for next time only now, so that the follower does not wait for that.
        for old, new in zip(self.previous, self.tensors, strict=True):
            np.copyto(old, new)
        return reply | {"publishMs": now() - reply["at"]}

    def receive(self) -> Reply:
        decompressor = self.zstd.ZstdDecompressor()
        for tensor in self.tensors:
            length, checksum = HEADER.unpack(self.stream.read(HEADER.size))
            tensor ^= np.frombuffer(decompressor.decompress(self.stream.read(length)), np.uint8)
            if self.digest(tensor.data) != checksum:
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


def shard(module: torch.nn.Module) -> None:
    """FSDP2, with one rank."""
    from torch.distributed.fsdp import fully_shard

    device = next(module.parameters()).device
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    mesh = distributed.init_device_mesh(device.type, (1,))
    for part in (*module.children(), module):
        fully_shard(part, mesh=mesh)


def digest(bits: torch.Tensor) -> torch.Tensor:
    """Stands for a tensor that would take too long to copy to the host: weighted sums of its elements."""
    weights = torch.arange(1, 2**21, 2, device=bits.device)
    return torch.stack([(part * weights[: len(part)]).sum() for part in bits.split(len(weights))]).cpu()


class Modules(Agent):
    def build(self, workload: dict[str, Any], systems: list[str]) -> None:
        self.steps = RealSteps(**workload) if "files" in workload else SyntheticSteps(**workload)
        kinds = {"weightsync": WeightSync, "xor-zstd": XorZstd, "script": Script, "gloo": Gloo}
        self.systems = {name: kinds[name](self.steps.module) for name in systems}

    def reconnect(self, dir: str, options: dict[str, Any] | None = None, is_sharded: bool = False) -> None:
        ours = self.systems["weightsync"]
        self.systems = {"weightsync": ours}
        ours.mesh.close()
        if is_sharded:
            shard(self.steps.module)
        ours.mesh = weightsync.connect(dir, **(options or {}))

    def move(self, start: int, end: int) -> None:
        self.steps.move(start, end)
        finished()

    def system(self, name: str, method: str, **arguments: Any) -> Any:
        return getattr(self.systems[name], method)(**arguments)

    def check(self) -> Reply:
        crc = 0
        for bits in bits_of(self.steps.module):
            crc = zlib.crc32((bits if bits.is_cpu else digest(bits)).numpy().data, crc)
        return {"crc": crc}


if __name__ == "__main__":
    Modules().serve()
