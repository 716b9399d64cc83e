"""Runs in each of vLLM's workers. It stages a version while the engine serves, and writes it in the pause."""

import base64
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from vllm.distributed import get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.v1.worker.worker_base import WorkerBase

from .._control.daemon import Daemon, data_folder
from .._control.download import download_patches
from .._errors import BadArgumentError, WeightSyncError, describe
from .._tensors.change import Array
from .._tensors.torch import synchronize, to_torch
from ._copy import HostCopy
from ._places import Places, Scatter, Tensors
from ._reload import finish_patch, reload_whole

_DAEMON_PATIENCE = 10.0
_log = logging.getLogger("vllm.weightsync")

# `/collective_rpc` is the only route that returns what a worker says, and it reaches only the worker's own methods.
WorkerBase.weightsync_stage = lambda worker, **given: worker.weight_transfer_engine.stage(**given)
WorkerBase.weightsync_files = lambda worker, **given: worker.weight_transfer_engine.files(**given)


@contextmanager
def _together() -> Iterator[None]:
    """All of a group's workers fail if one does. After one failure, vLLM before 0.36 hears only the first in time."""
    group, cause = get_tp_group(), None
    causes: list[str | None] = [None] * group.world_size
    try:
        yield
    except Exception as error:
        cause = describe(error)
        raise
    finally:
        if group.world_size > 1:
            torch.distributed.all_gather_object(causes, cause, group.cpu_group)
    if any(causes):
        raise WeightSyncError(next(filter(None, causes)))


@dataclass
class UpdateInfo:
    version: str


class WeightSyncEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = dict
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._copy = HostCopy(get_tp_group())
        self._thread = ThreadPoolExecutor(1, "weightsync-stage")
        self._staging: tuple[str, Future[Scatter | None]] | None = None
        self._loaded: str | None = None
        """The id of the version that the model holds, if it is whole."""
        self._places: Places | None = None
        self._may_patch = self.model_config.quantization is None

    def files(self, names: str) -> dict[str, str]:
        """Those of the named files that the engine started on, in base64."""
        config, found = self.model_config, {}
        for name in names.split():
            is_models = name in ("config.json", "generation_config.json") or "processor" in name
            place, revision = (
                (config.model, config.revision) if is_models else (config.tokenizer, config.tokenizer_revision)
            )
            is_hub_id = not Path(place).exists() and place.count("/") < 2 and place[0] not in "./"
            path = try_to_load_from_cache(place, name, revision=revision) if is_hub_id else f"{place}/{name}"
            if isinstance(path, str) and Path(path).is_file():
                found[name] = base64.b64encode(Path(path).read_bytes()).decode()
        return found

    def stage(self, attempt: str, dir: str, model: str, version: str) -> dict[str, object]:
        """The daemon repeats this until it is done. It never waits, since the engine stands still meanwhile."""
        if not self._staging or self._staging[0] != attempt:
            self._staging = attempt, self._thread.submit(self._fetch, dir, model, version)
        is_done = self._staging[1].done()
        error = is_done and self._staging[1].exception()
        return {"done": is_done, "error": describe(error) if error else None}

    def _fetch(self, dir: str, model: str, version: str) -> Scatter | None:
        """`$WEIGHTSYNC_DIR` wins over `dir`, since a container may have that folder somewhere else."""
        daemon, since = Daemon(data_folder(None, dir), _DAEMON_PATIENCE), self._copy.version
        with download_patches(daemon, model, at=version, since=since) as download:
            is_patch = since == self._loaded and not download.is_complete
            scatter = Scatter(self._places) if self._places and is_patch else None
            self._copy.take(download, scatter.add if scatter else lambda *_: None)
        return scatter

    def start_weight_update(self) -> None:
        """No worker goes on unless all have staged their shares of the copy."""
        with _together():
            if self._staging:
                self._staging[1].result()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """The base class would synchronise a CPU too, which fails."""
        with _together():
            self.receive_weights(self.parse_update_info(update_info))
            synchronize(torch.device(self.device))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """All of the update is here, so that no lost call can leave the layers taken apart."""
        if not self._staging or self._copy.version != update_info.version:
            raise BadArgumentError("That version has not been staged. Let the daemon drive this back end.")
        scatter, self._staging, self._loaded = self._staging[1].result(), None, None
        if not (scatter and self._patch(scatter)):
            self._reload()
        self._loaded = update_info.version

    def _patch(self, scatter: Scatter) -> bool:
        try:
            scatter.write(self._tensors(self._copy.shared))
            finish_patch(self.model, self.model_config)
        except Exception as error:
            _log.warning("weightsync reloads whole, since a patch failed. %s", describe(error))
            return False
        return True

    def _reload(self) -> None:
        """A loader may write to what it is given, so it gets a mapping of its own."""
        self._places, places, refusal = None, None, None
        if self._may_patch:
            try:
                tensors = self._tensors(self._copy.arrays())
                places = Places(tensors, lambda: self.model.load_weights(self._named(tensors)))
            except Exception as error:
                refusal = describe(error)
        reload_whole(self.model, self.model_config, self.device, self._named(self._tensors(self._copy.arrays())))
        if places:
            try:
                places.prove(self.model, self._tensors(self._copy.shared))
                self._places = places
            except Exception as error:
                refusal = describe(error)
        if refusal is not None:
            self._may_patch = False
            _log.info("weightsync will reload whole, since vLLM does not keep these weights as they came. %s", refusal)

    def _tensors(self, arrays: dict[str, Array]) -> Tensors:
        return {name: to_torch(self._copy.layout[name].dtype, bits) for name, bits in arrays.items()}

    def _named(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, tensors[spec.owner]) for name, spec in self._copy.layout.items())

    def init_transfer_engine(self, init_info: object) -> None:
        """`stage` is told all that it needs."""

    def finish_weight_update(self) -> None:
        """See `receive_weights`."""

    def shutdown(self) -> None:
        """Nothing stays open between updates."""
