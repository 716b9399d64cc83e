"""All the bytes over one new TCP connection, into memory: what the link can do."""

import socket
from typing import Any

from agent import Peer, Reply, now


class BareSocket(Peer):
    def listen(self, ip: str, **_: Any) -> Any:
        self.server = socket.create_server((ip, 0))
        return self.server.getsockname()

    def connect(self, address: list[Any], file: str, **_: Any) -> None:
        self.load(file)
        self.address = (address[0], address[1])

    def send(self) -> Reply:
        at = now()
        with self.server.accept()[0] as stream:
            stream.sendall(self.flat.data)
        return {"at": at}

    def receive(self) -> Reply:
        with socket.create_connection(self.address) as stream:
            rest = self.flat.data
            while len(rest):
                count = stream.recv_into(rest)
                if not count:
                    raise ConnectionError("The sender stopped early.")
                rest = rest[count:]
        return {"at": now()}


BareSocket().serve()
