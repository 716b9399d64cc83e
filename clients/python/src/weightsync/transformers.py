"""A callback for the `Trainer` of Transformers, and so for those of TRL."""

from concurrent.futures import Future
from typing import Any

from transformers import TrainerCallback

from ._control.daemon import Daemon, data_folder
from ._errors import BadArgumentError, quote, warn
from ._mesh.mesh import Mesh, connect
from ._publish.publication import PublishOptions
from ._records import Published
from ._tensors.weights import is_sharded

__all__ = ["WeightSyncCallback"]


def _is_partitioned(model: Any) -> bool:
    """Accelerate's own config can turn FSDP on without the Trainer's arguments saying so."""
    by_fsdp = any(getattr(each, "_is_fsdp_managed_module", False) for each in model.modules())
    return by_fsdp or any(hasattr(each, "ds_id") for each in model.parameters())


class WeightSyncCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model when training begins, every `every` steps in the background, and when it ends.

    `options` are those of `Mesh.publish`, but for `step`. Without a `mesh`, it connects by itself. A step that fails
    is a warning, and training goes on. A failure of the first or the last is raised. A sharded model, as under FSDP2,
    is published by all ranks together.
    """

    def __init__(self, model: str, *, every: int = 1, mesh: Mesh | None = None, **options: Any) -> None:
        if not isinstance(every, int) or every < 1:
            raise BadArgumentError(f"`every` is a number of steps, from 1 up, not {quote(every)}.")
        if PublishOptions(**options).step is not None:
            raise BadArgumentError("The callback gives each version the trainer's step. Leave `step` out.")
        self.version: Published | None = None
        """The last that is known to be published."""
        self._model = model
        self._every = every
        self._given = mesh
        self._options = options
        self._mesh: Mesh | None = None
        self._pending: list[tuple[int, Future[Published]]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        model = objects["model"]
        sharded = is_sharded(model)
        # On every rank, so that none is left waiting for the others.
        if not sharded and (args.fsdp or _is_partitioned(model)):
            raise BadArgumentError(
                "Under FSDP1 or ZeRO-3 no rank has the whole model, and its shards are not DTensors. Use FSDP2, "
                'or save whole checkpoints and publish those with "weightsync publish --watch".'
            )
        if not sharded and not state.is_world_process_zero:
            return
        # If connect() failed on the first rank alone, the others would wait for it.
        self._mesh = self._given or (Mesh(Daemon(data_folder(None), 30)) if sharded else connect())
        tokenizer = objects.get("processing_class")
        first = {"tokenizer": tokenizer if hasattr(tokenizer, "save_pretrained") else None, **self._options}
        self.version = self._mesh.publish(self._model, model, **first | {"step": state.global_step})

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not self._mesh:
            return
        self._look(wait=False)
        if state.global_step % self._every == 0:
            future = self._mesh.async_publish(self._model, objects["model"], **self._later(state))
            self._pending.append((state.global_step, future))

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        mesh, self._mesh = self._mesh, None
        if not mesh:
            return
        try:
            self._look(wait=True)
            if args.load_best_model_at_end or not self.version or self.version.step != state.global_step:
                self.version = mesh.publish(self._model, objects["model"], **self._later(state))
        finally:
            if not self._given:
                mesh.close()

    def _later(self, state: Any) -> dict[str, Any]:
        """The first version has the layout and the tokenizer, and is the one that `expect` and `base` are about."""
        first_only = {"new_layout": False, "tokenizer": None, "expect": None, "base": None}
        return self._options | first_only | {"step": state.global_step}

    def _look(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][1].done()):
            step, future = self._pending.pop(0)
            if error := future.exception():
                warn(f"Publishing step {step} of {quote(self._model)} failed, and training goes on: {error}")
            else:
                self.version = future.result()
