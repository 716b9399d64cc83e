"""A callback for Lightning's `Trainer`."""

from typing import Any

from lightning.pytorch import Callback

from ._errors import BadArgumentError, listed, quote
from ._mesh.mesh import Mesh
from ._records import Published
from ._training import Run

__all__ = ["WeightSyncCallback"]


class WeightSyncCallback(Callback):  # type: ignore[misc]
    """As the callback of `weightsync.transformers`. `submodule`, such as "actor", is the part that is published."""

    def __init__(
        self, model: str, *, submodule: str = "", every: int = 1, mesh: Mesh | None = None, **options: Any
    ) -> None:
        self._run, self._submodule = Run(model, mesh, options, every), submodule

    @property
    def version(self) -> Published | None:
        """The last that is known to be published."""
        return self._run.version

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._run.begin(self._part_of(module), trainer.global_step, trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._run.step(self._part_of(module), trainer.global_step)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        # By now, a callback that averages weights has put them in place.
        self._run.end(self._part_of(module), trainer.global_step, has_changed=True)

    def on_exception(self, *_: Any) -> None:
        self._run.close()

    def _part_of(self, module: Any) -> Any:
        try:
            return module.get_submodule(self._submodule)
        except AttributeError:
            known = listed(map(quote, module._modules))
            raise BadArgumentError(f"The module has no submodule {quote(self._submodule)}. It has {known}.") from None
