"""TRL's asynchronous GRPO trainer, with a weight transfer that reaches any number of servers."""

import time
from collections import deque
from functools import partial
from typing import Any
from unittest.mock import patch

from trl.trainer import async_grpo_trainer as base

from ._errors import BadArgumentError, NotServingError, WaitTimeoutError, warn
from ._libraries.transformers import TransformersPart
from ._mesh.mesh import Mesh
from ._publish.offer import saved_files
from ._tensors.weights import is_sharded
from ._training import Run

__all__ = ["AsyncGRPOTrainer", "WeightTransfer"]


class WeightTransfer:
    """Publishes each version and waits for the servers. `options` are those of `Mesh.publish`, but for `step`."""

    def __init__(self, model: str = "policy", *, mesh: Mesh | None = None, **options: Any) -> None:
        self.max_lag: int = options.get("max_lag") or 0
        self._run = Run(model, mesh, options | {"wait": True})
        self._is_chosen = options.get("wait_for") is not None

    def _send(self, weights: Any, step: int, **first: Any) -> None:
        try:
            acks = self._run.publish(weights, step, first).acks
        except (NotServingError, WaitTimeoutError) as error:
            if self._is_chosen or not (acks := error.details.get("acks", [])):
                raise
            warn(f"Training goes on with the servers that have step {step}. Send no requests to the others. {error}")
        if not acks and not self._is_chosen:
            raise NotServingError(
                "No other node follows the model, so the rollouts would come from old weights. Start a server's node "
                "first. If this node drives the only server, pass wait_for=0."
            )


class AsyncGRPOTrainer(base.AsyncGRPOTrainer):  # type: ignore[misc]
    """TRL has no argument for another transfer, so this takes the place of its own. It needs no vLLM beside it."""

    def __init__(self, *args: Any, weight_transfer: WeightTransfer | None = None, **options: Any) -> None:
        self._transfer = weight_transfer or WeightTransfer()
        with patch.object(base, "WeightTransferClient", lambda **_: None):
            super().__init__(*args, **options)
        if self._transfer.max_lag > self.args.max_staleness:
            raise BadArgumentError("`max_lag` is over `max_staleness`, so every sample would be dropped. Lower it.")

    def train(self, *args: Any, **options: Any) -> Any:
        try:
            return super().train(*args, **options)
        finally:
            self._transfer._run.close()

    def _init_lora_sync(self, model: Any) -> bool:
        """TRL would hand an adapter's path to one server. So it is merged into the weights."""
        return False

    def _sync_weight_merged(self, began: float) -> tuple[float, float, float]:
        """Nothing is paused, so samples count as of the new version only once the servers have it."""
        send = partial(self._transfer._send, step=self.state.global_step, tokenizer=self.processing_class)
        model, is_main = self.accelerator.unwrap_model(self.model), self.accelerator.is_main_process
        if not base.is_peft_model(model):
            if is_main or is_sharded(model):
                send(model)
        elif is_main:
            send(self._streaming_iter(), files=saved_files(TransformersPart(model.get_base_model()).save_config))
        else:
            # Each rank has a part in making each tensor.
            deque(self._streaming_iter(), 0)
        if is_main:
            self.model_version += 1
            self.rollout_worker.update_model_version(self.model_version - self._transfer.max_lag)
        self.accelerator.wait_for_everyone()
        return began, began, time.time()
