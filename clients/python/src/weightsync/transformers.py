"""A callback for the `Trainer` of Transformers, and so for those of TRL."""

from typing import Any

from transformers import TrainerCallback

from ._mesh.mesh import Mesh
from ._records import Published
from ._training import Run

__all__ = ["WeightSyncCallback"]


class WeightSyncCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model when training begins, every `every` steps in the background, and when it ends.

    `options` are those of `Mesh.publish`, but for `step`. Without a `mesh`, it connects by itself. A step that fails
    is a warning, and training goes on. A failure of the first or the last is raised. A sharded model is published by
    all ranks together.
    """

    def __init__(self, model: str, *, every: int = 1, mesh: Mesh | None = None, **options: Any) -> None:
        self._run = Run(model, mesh, options, every)

    @property
    def version(self) -> Published | None:
        """The last that is known to be published."""
        return self._run.version

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        tokenizer = objects.get("processing_class")
        tokenizer = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        self._run.begin(objects["model"], state.global_step, state.is_world_process_zero, tokenizer=tokenizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._run.step(objects["model"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._run.end(objects["model"], state.global_step, args.load_best_model_at_end)
