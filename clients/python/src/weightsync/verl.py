"""A checkpoint engine for verl, which importing this registers as the back end "weightsync"."""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from ._control.daemon import Daemon, Deadline, data_folder, model_path
from ._control.download import download_tensors
from ._errors import HeadMovedError, NotFoundError, quote
from ._mesh.mesh import Mesh
from ._tensors.torch import to_torch
from ._training import Run

__all__ = ["WeightSyncCheckpointEngine"]

_UPDATE = "verl.update"


class WeightSyncCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """The first actor publishes each update, and each rollout worker reads that very version from its own daemon.

    A worker waits up to `timeout` seconds for it. `options` are those of `Mesh.publish`, but for `step`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        model: str = "policy",
        dir: str | None = None,
        timeout: float = 1800,
        **options: Any,
    ) -> None:
        self._daemon = Daemon(data_folder(dir), 30)
        self._mesh = Mesh(self._daemon)
        self._run = Run(model, self._mesh, options)
        self._model, self._is_master, self._timeout = model, is_master, timeout
        self._metadata = dict(options.get("metadata") or {})

    def prepare(self) -> dict[str, Any]:
        """verl's step does not tell updates apart: it may be absent, and repeats when a run resumes."""
        after = 0
        with suppress(NotFoundError):
            after = self._mesh.log(self._model, limit=1)[0].seq if self._is_master else 0
        return {"after": after, "update": uuid.uuid4().hex}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], ...]:
        sizes = (actor_wg_world_size, rollout_world_size)
        return tuple({key: [value] * size for key, value in metadata[0].items()} for size in sizes)

    def init_process_group(self, after: int, update: str) -> None:
        self._after, self._update = after, update

    def finalize(self) -> None:
        """The baseline stays, for the next update."""

    async def send_weights(self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None) -> dict[str, int]:
        if not self._is_master:
            # Each rank has a part in making each tensor.
            deque(weights, 0)
            return {}
        version = self._run.publish(weights, global_steps, {}, metadata=self._metadata | {_UPDATE: self._update})
        return {"weightsync/seq": version.seq, "weightsync/bytes": version.bytes}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Any]]:
        """Every tensor, one at a time: an engine corrupts a fused layer that comes in part."""
        deadline, path = Deadline(self._timeout), model_path(self._model, "wait")

        def wait() -> Any:
            query = {"version": self._after + 1, "timeout": deadline.milliseconds}
            return self._daemon.call("GET", path, query, patience=None)

        version = await asyncio.to_thread(self._daemon.repeating, wait)
        if version["metadata"].get(_UPDATE) != self._update:
            raise HeadMovedError(
                f"Version {version['seq']} of {quote(self._model)} is not this run's update. "
                "Give each run a `model` of its own, and join every machine's daemon to one mesh."
            )
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        with download_tensors(self._daemon, self._model, at=version["id"]) as tensors:
            for owner, dtype, bits in tensors:
                tensor = to_torch(dtype, bits).to(device)
                for name in (name for name, its in tensors.owners.items() if its == owner):
                    yield name, tensor


CheckpointEngineRegistry.register("weightsync")(WeightSyncCheckpointEngine)
