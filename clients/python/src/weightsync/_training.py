"""What the layers for training frameworks share: the versions of one run."""

from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import Any

from ._control.daemon import Daemon, data_folder
from ._errors import BadArgumentError, NotFoundError, quote, warn
from ._mesh.mesh import Mesh
from ._publish.publication import PublishOptions
from ._records import Published, Version
from ._tensors.weights import is_sharded

_FIRST_ONLY = ("new_layout", "tokenizer", "expect", "base", "resumes")
_LOOKED_BACK = 10_000


def _resumed(mesh: Mesh, model: str, step: int | None) -> Version | int | None:
    """The newest version of the step that a run begins at, or of the nearest before it. 0 starts over."""
    try:
        log = mesh.log(model, limit=_LOOKED_BACK if step else 1)
    except NotFoundError:
        return None
    earlier = (each for each in log if step and each.step is not None and each.step <= step)
    return None if step is None else max(earlier, key=attrgetter("step", "seq"), default=0)


class Run:
    """It can be pickled until it has begun, for a trainer that spawns its ranks."""

    def __init__(self, model: str, mesh: Mesh | None, options: dict[str, Any], every: int = 1) -> None:
        if not isinstance(every, int) or every < 1:
            raise BadArgumentError(f"`every` is a number of steps, from 1 up, not {quote(every)}.")
        PublishOptions(**options)
        if "step" in options:
            raise BadArgumentError("Each version gets the trainer's step. Leave `step` out.")
        self.version: Published | None = None
        """The last that is known to be published."""
        self._model, self._given, self._options, self._every = model, mesh, options, every
        self._later = {key: value for key, value in options.items() if key not in _FIRST_ONLY}
        self._mesh: Mesh | None = None
        self._step = 0
        self._pending: list[tuple[int, Future[Published]]] = []

    def begin(self, weights: Any, step: int, is_main: bool, **first: Any) -> None:
        """Every rank calls it. Unless the weights are sharded, the others then do nothing."""
        if is_main or is_sharded(weights):
            self.close()
            self.publish(weights, step, first)

    def publish(self, weights: Any, step: int | None, first: dict[str, Any], **own: Any) -> Published:
        """`first` has defaults for the version that begins the run, and `own` this version's options."""
        options = self._later
        if not self._mesh:
            # If connect() failed on the first rank alone, the others would wait for it.
            self._mesh, self._step = self._given or Mesh(Daemon(data_folder(None), 30)), step or 0
            find = partial(_resumed, self._mesh, self._model, step)
            resumes = self._mesh._sharded.on_first_rank(self._model, find) if is_sharded(weights) else find()
            options = first | {"resumes": resumes} | self._options
        self.version = self._mesh.publish(self._model, weights, step=step, **options | own)
        return self.version

    def step(self, weights: Any, step: int) -> None:
        """In the background. A trainer may repeat a step, or skip some."""
        if self._mesh:
            self._look(wait=False)
            if step // self._every > self._step // self._every:
                self._pending.append((step, self._mesh.async_publish(self._model, weights, step=step, **self._later)))
            self._step = step

    def end(self, weights: Any, step: int, has_changed: bool = False) -> None:
        try:
            self._look(wait=True)
            if self._mesh and (has_changed or not self.version or self.version.step != step):
                self.publish(weights, step, {})
        finally:
            self.close()

    def close(self) -> None:
        mesh, self._mesh = self._mesh, None
        if mesh and not self._given:
            mesh.close()

    def _look(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][1].done()):
            step, future = self._pending.pop(0)
            if error := future.exception():
                warn(f"Publishing step {step} of {quote(self._model)} failed, and training goes on: {error}")
            else:
                self.version = future.result()
