"""A peer's process, as bench/speed/agent.ts drives it: one line of JSON in, one out."""

import json
import os
import socket
import sys
import time
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Reply = dict[str, float]


def now() -> float:
    """Milliseconds on the clock that Node's hrtime reads."""
    return time.monotonic() * 1000


def free_port(ip: str) -> int:
    with socket.create_server((ip, 0)) as server:
        return int(server.getsockname()[1])


class Agent:
    def serve(self) -> None:
        # Whatever a library prints goes to stderr.
        replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        for line in sys.stdin:
            request = json.loads(line)
            try:
                reply = getattr(self, request.pop("op"))(**request)
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
                os.killpg(0, 9)
            print(json.dumps(reply), file=replies, flush=True)


class Peer(Agent):
    """The publisher gets `listen`, `accept`, `load` and `send`; the follower `connect` and `receive`."""

    flat: Bytes
    tensors: list[Bytes]

    def load(self, file: str, **_: Any) -> None:
        """Reads a safetensors file as one array of bytes, with a view for each tensor."""
        with open(file, "rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            self.flat = np.fromfile(stream, np.uint8)
        header.pop("__metadata__", None)
        self.tensors = [self.flat[slice(*entry["data_offsets"])] for entry in header.values()]

    def accept(self) -> None:
        """Runs while the follower connects."""

    def prepare(self) -> None:
        """Runs before each step, untimed."""

    def check(self) -> Reply:
        crc = 0
        for tensor in self.tensors:
            crc = zlib.crc32(tensor.data, crc)
        return {"crc": crc}
