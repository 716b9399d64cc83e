"""XOR with the previous step, zstd level 1, and a checksum of the result; tensor by tensor over plain TCP."""

import socket
import struct
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
import zstandard
from agent import Peer, Reply, now

CHECKSUMS: dict[str, Callable[[Any], int]] = {"adler32": zlib.adler32, "xxh3": xxhash.xxh3_64_intdigest}
HEADER = struct.Struct("<QQ")


class XorZstd(Peer):
    def __init__(self, checksum: str) -> None:
        self.checksum = CHECKSUMS[checksum]

    def listen(self, ip: str, **_: Any) -> Any:
        self.previous = self.tensors
        self.server = socket.create_server((ip, 0))
        return self.server.getsockname()

    def accept(self) -> None:
        self.socket = self.server.accept()[0]
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connect(self, address: list[Any], file: str, **_: Any) -> None:
        self.load(file)
        self.stream = socket.create_connection((address[0], address[1])).makefile("rb")

    def send(self) -> Reply:
        reply = {"at": now(), "bytes": 0, "workMs": 0}
        compressor = zstandard.ZstdCompressor(level=1)
        for old, new in zip(self.previous, self.tensors, strict=True):
            started = now()
            # The old step is not needed again, so its memory takes the XOR.
            delta = compressor.compress(np.bitwise_xor(old, new, out=old).data)
            header = HEADER.pack(len(delta), self.checksum(new.data))
            reply["workMs"] += now() - started
            reply["bytes"] += len(delta) + len(header)
            self.socket.sendall(header)
            self.socket.sendall(delta)
        self.previous = self.tensors
        return reply

    def receive(self) -> Reply:
        work = 0.0
        decompressor = zstandard.ZstdDecompressor()
        for tensor in self.tensors:
            length, checksum = HEADER.unpack(self.stream.read(HEADER.size))
            delta = self.stream.read(length)
            started = now()
            tensor ^= np.frombuffer(decompressor.decompress(delta), np.uint8)
            if self.checksum(tensor.data) != checksum:
                raise ValueError("A tensor has the wrong checksum.")
            work += now() - started
        return {"at": now(), "workMs": work}


XorZstd(sys.argv[1]).serve()
