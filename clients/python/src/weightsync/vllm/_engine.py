"""Runs in each of vLLM's workers, and streams a version from the daemon into the model."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from .._control.daemon import Daemon, data_folder
from .._control.download import download_tensors
from .._errors import LayoutMismatchError, listed, quote
from .._tensors.torch import to_torch

_DAEMON_PATIENCE = 10.0


@dataclass
class InitInfo:
    dir: str | None = None
    """The daemon's folder. `$WEIGHTSYNC_DIR` wins, since a container may have it somewhere else."""


@dataclass
class UpdateInfo:
    model: str
    version: str | int
    """The daemon gives an id, so that every worker loads the same."""


class WeightSyncEngine(WeightTransferEngine):  # type: ignore[misc]
    """It hands over every tensor each time. vLLM fuses layers, and would silently corrupt one that came in part."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False
    _dir: str | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Fails if the daemon is out of reach, before anything is paused."""
        self._dir = init_info.dir
        self._daemon().call("GET", "status")

    def start_weight_update(self) -> None:
        """The whole reload is in `receive_weights`, so that no lost call can leave the layers taken apart."""

    def finish_weight_update(self) -> None:
        """See `start_weight_update`."""

    def shutdown(self) -> None:
        """Nothing stays open between updates."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        # The base class does so on a CPU too, where it fails.
        if torch.device(self.device).type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: UpdateInfo) -> None:
        needed = {name.replace(".base_layer.", ".") for name, _ in self.model.named_parameters()}
        initialize_layerwise_reload(self.model)
        try:
            with closing(self._tensors(update_info)) as tensors:
                loaded = self.model.load_weights(tensors)
        except BaseException:
            self._forget_parts()
            raise
        finally:
            finalize_layerwise_reload(self.model, self.model_config)
        # A quantised model makes some of its parameters itself.
        is_known = loaded is not None and self.model_config.quantization is None
        if is_known and (missing := needed - {name.replace(".base_layer.", ".") for name in loaded}):
            raise LayoutMismatchError(
                f"{quote(update_info.model)} has nothing for {listed(map(quote, sorted(missing)))}. "
                "Start vLLM on a checkpoint of the same architecture."
            )

    def _daemon(self) -> Daemon:
        return Daemon(data_folder(None, self._dir), _DAEMON_PATIENCE)

    def _tensors(self, info: UpdateInfo) -> Generator[tuple[str, torch.Tensor], None, None]:
        with download_tensors(self._daemon(), info.model, at=info.version) as tensors:
            names: dict[str, list[str]] = {}
            for name, owner in tensors.owners.items():
                names.setdefault(owner, []).append(name)
            for owner, dtype, bits in tensors:
                for name in names[owner]:
                    yield name, to_torch(dtype, bits)

    def _forget_parts(self) -> None:
        """A layer that has only some of its tensors then keeps the weights that it had."""
        for layer in self.model.modules():
            info = get_layerwise_info(layer)
            info.loaded_weights.clear()
            info.load_numel = 0
