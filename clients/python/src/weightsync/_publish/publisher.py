"""Publishes weights that one process has: compares them with the baseline, and sends what differs."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

from .._control.daemon import Daemon, Deadline, model_path
from .._errors import NoDaemonError, NotFoundError, StoppedError
from .._patches.baseline import Baselines, Step
from .._records import Published, parse_version
from .._tensors.weights import Weights
from .background import Background, Prepared
from .offer import Head
from .publication import PublishOptions, pairs_publication, publication
from .upload import Upload


class Publisher:
    def __init__(self, daemon: Daemon, baselines: Baselines) -> None:
        self.baselines = baselines
        self.background = Background()
        self._daemon = daemon
        self._heads: dict[str, Head] = {}
        """The last that it saw of each model."""

    def publish(
        self, model: str, weights: Weights, pairs: Iterator[tuple[str, Any]] | None, options: PublishOptions
    ) -> Published:
        upload, step = self._compare(model, weights, pairs, options, self.find_head(model, options), lazily=True)
        with closing(step):
            return self._send(upload, step)

    def async_publish(
        self, model: str, weights: Weights, pairs: Iterator[tuple[str, Any]] | None, options: PublishOptions
    ) -> "Future[Published]":
        def prepare() -> Prepared:
            upload, step = self._compare(model, weights, pairs, options, self.recall_head(model, options), lazily=False)
            step.release()
            return lambda: self._send(upload, step), step.close

        self._daemon.check_open()
        return self.background.add(model, options.step, prepare)

    def head(self, model: str) -> Head:
        head = self._heads[model] = Head.of(self._daemon.get(model_path(model, "layout")))
        return head

    def find_head(self, model: str, options: PublishOptions) -> Head | None:
        """None if there is none, or if the weights need not fit it."""
        model_path(model, "")
        self._heads.pop(model, None)
        with suppress(NotFoundError):
            return None if options.new_layout else self.head(model)
        return None

    def recall_head(self, model: str, options: PublishOptions) -> Head | None:
        """Once it has seen a head, it never waits for a daemon that is away: the upload does."""
        path = model_path(model, "layout")
        if not options.new_layout and (head := self._heads.get(model)):
            with suppress(NoDaemonError, StoppedError, NotFoundError):
                head = self._heads[model] = Head.of(self._daemon.call("GET", path, connect_by=Deadline(0)))
            return head
        if not options.new_layout:
            # One that is queued may be about to make the layout.
            self.background.wait(model)
        return self.find_head(model, options)

    def _compare(
        self,
        model: str,
        weights: Weights,
        pairs: Iterator[tuple[str, Any]] | None,
        options: PublishOptions,
        head: Head | None,
        lazily: bool,
    ) -> tuple[Upload, Step]:
        step = Step(self.baselines, model)
        try:
            if pairs:
                return pairs_publication(model, pairs, options, head, lambda one: step.compare(one, is_all=False)), step
            upload, owners = publication(model, weights, options, head)
            step.compare(owners, lazily=lazily)
            return upload, step
        except BaseException:
            step.close()
            raise

    def _send(self, upload: Upload, step: Step) -> Published:
        names = [name for name, spec in upload.layout.items() if spec.owner == name]

        def post(since: str | None) -> Any:
            patched = upload.patchable if since else ()
            changes = ((name, change) for name in names for change in step.changes(name, name not in patched))
            return upload.post(
                self._daemon, changes, lambda: [each for name in names for each in step.sums(name)], since
            )

        return parse_version(Published, upload.deliver(post, step.since, step.stamp))
