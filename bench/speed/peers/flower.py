"""Flower's server sends the weights to one client's `fit`, over a standing gRPC stream, which nothing has to poll."""

import os
import queue
import threading
from typing import Any

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

from agent import Peer, Reply, free_port, now
from flwr.client import NumPyClient, start_client
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.server import SimpleClientManager
from flwr.server.superlink.fleet.grpc_bidi.grpc_server import start_grpc_server

arrivals: queue.Queue[tuple[float, list[Any]]] = queue.Queue()


class Follower(NumPyClient):
    def fit(self, parameters: list[Any], config: Any) -> tuple[list[Any], int, dict[str, Any]]:
        arrivals.put((now(), parameters))
        return [], 1, {}


class Flower(Peer):
    def listen(self, ip: str, **_: Any) -> str:
        address = f"{ip}:{free_port(ip)}"
        self.clients = SimpleClientManager()
        self.server = start_grpc_server(self.clients, address)
        return address

    def accept(self) -> None:
        [self.client] = self.clients.sample(1)

    def connect(self, address: str, **_: Any) -> None:
        arguments = {"server_address": address, "client": Follower().to_client(), "insecure": True}
        threading.Thread(target=start_client, kwargs=arguments, daemon=True).start()

    def send(self) -> Reply:
        at = now()
        self.client.fit(FitIns(ndarrays_to_parameters(list(self.tensors)), {}), timeout=None, group_id=0)
        return {"at": at}

    def receive(self) -> Reply:
        at, self.tensors = arrivals.get()
        return {"at": at}


Flower().serve()
