"""hivemind's way to hand weights over: `load_state_from_peers`, without compression, in a DHT of these two peers."""

from typing import Any

import torch
from agent import Peer, Reply, now

# hivemind's mixture-of-experts layers, which are not used here, need this on import. Newer PyTorch has dropped it.
if not hasattr(torch.jit, "script"):
    setattr(torch.jit, "script", lambda function: function)  # noqa: B010

import hivemind


class Hivemind(Peer):
    def halves(self) -> list[torch.Tensor]:
        """As f16, the bits travel as they are. By default hivemind would widen bf16 to f32."""
        return [torch.from_numpy(tensor).view(torch.float16) for tensor in self.tensors]

    def join(self, ip: str, peers: list[str]) -> None:
        self.is_publisher = not peers
        self.dht = hivemind.DHT(peers, host_maddrs=[f"/ip4/{ip}/tcp/0"], start=True)
        tensors = [tensor.clone() for tensor in self.halves()]
        self.averager = hivemind.DecentralizedAverager(
            tensors, self.dht, prefix="bench", allow_state_sharing=self.is_publisher, start=True
        )

    def listen(self, ip: str, **_: Any) -> str:
        self.join(ip, [])
        return str(self.dht.get_visible_maddrs()[0])

    def connect(self, ip: str, address: str, file: str, **_: Any) -> None:
        self.load(file)
        self.join(ip, [address])

    def prepare(self) -> None:
        if self.is_publisher:
            with self.averager.get_tensors() as shared:
                for target, source in zip(shared, self.halves(), strict=True):
                    target.copy_(source)

    def send(self) -> Reply:
        return {"at": now()}

    def receive(self) -> Reply:
        _, tensors = self.averager.load_state_from_peers()
        at = now()
        self.tensors = [tensor.view(torch.uint8).numpy() for tensor in tensors]
        return {"at": at}


Hivemind().serve()
