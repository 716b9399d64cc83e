"""Publishes weights that one process has: compares them with the baseline, and sends what differs."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from .._control.daemon import Daemon, Deadline, model_path
from .._control.download import download_files
from .._control.frames import layout_of
from .._errors import NoDaemonError, NotFoundError, StoppedError
from .._libraries.settings import settings_files
from .._patches.baseline import Baselines, Step
from .._records import Published, parse_version
from .background import Background, Prepared
from .offer import Head
from .publication import PublishOptions, compared
from .upload import Upload


class Publisher:
    def __init__(self, daemon: Daemon, baselines: Baselines) -> None:
        self.baselines = baselines
        self.background = Background()
        self._daemon = daemon
        self._heads: dict[str, Head] = {}
        """The last that it saw of each model."""

    def publish(self, model: str, weights: Any, options: PublishOptions) -> Published:
        head = self.find_head(model, options)
        with closing(Step(self.baselines, model, lazily=not isinstance(weights, Iterator))) as step:
            return self._send(compared(model, weights, options, head, step), step)

    def async_publish(self, model: str, weights: Any, given: Mapping[str, Any]) -> "Future[Published]":
        def prepare() -> Prepared:
            head = self.recall_head(model, options)
            with ExitStack() as stack:
                step = stack.enter_context(closing(Step(self.baselines, model)))
                upload = compared(model, weights, options, head, step)
                step.release()
                return lambda: self._send(upload, step), stack.pop_all().close

        self._daemon.check_open()
        options = PublishOptions(**given)
        return self.background.add(model, options.step, prepare)

    def head(self, model: str, with_files: bool = False) -> Head:
        return self._seen(model, self._daemon.get(model_path(model, "layout")), with_files)

    def find_head(self, model: str, options: PublishOptions) -> Head | None:
        """None if there is none, or if the weights need not fit it. `quantize` then still needs its config."""
        kept = None
        with suppress(NotFoundError):
            if not options.new_layout:
                return self.head(model)
            if options.quantize:
                kept = replace(self.head(model, with_files=True), layout={})
        self._heads.pop(model, None)
        return kept

    def recall_head(self, model: str, options: PublishOptions) -> Head | None:
        """Once it has seen a head, it never waits for a daemon that is away: the upload does."""
        if not options.new_layout and (head := self._heads.get(model)):
            with suppress(NoDaemonError, StoppedError, NotFoundError):
                reply = self._daemon.call("GET", model_path(model, "layout"), connect_by=Deadline(0))
                head = self._seen(model, reply)
            return head
        if not options.new_layout:
            # One that is queued may be about to make the layout.
            self.background.wait(model)
        return self.find_head(model, options)

    def _seen(self, model: str, reply: dict[str, Any], with_files: bool = False) -> Head:
        """A publish needs the files only for names, which stay as long as the layout does."""
        layout, version, known = layout_of(reply["tensors"]), reply["version"], self._heads.get(model)
        if with_files or not known or (known.layout, known.companions) != (layout, version["files"]):
            files = download_files(self._daemon, model, settings_files(version["files"]), version["id"])
            known = self._heads[model] = Head(layout, version["files"], files)
        return known

    def _send(self, upload: Upload, step: Step) -> Published:
        names = [name for name, spec in upload.layout.items() if spec.owner == name]

        def post(since: str | None) -> Any:
            patched = upload.patchable if since else ()
            changes = ((name, change) for name in names for change in step.changes(name, name not in patched))
            return upload.post(self._daemon, since, changes, lambda: [one for name in names for one in step.sums(name)])

        return parse_version(Published, upload.deliver(post, step.since, step.stamp))
