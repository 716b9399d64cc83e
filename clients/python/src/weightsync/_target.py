"""Fits updates to the caller's tensors: everything is checked and staged before anything is written."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ._binding import Binder, Binding, Placed, bind
from ._bodies import Update
from ._errors import LayoutMismatchError, error_of, listed, quote
from ._names import MAIN, folder_of
from ._numpy import to_numpy
from ._part import Match, Route
from ._records import Version
from ._sentinel import Sentinel
from ._slot import Change, Slot
from ._warnings import warn
from ._weights import Weights, check_writable, synchronizer, uses_fsdp


@dataclass(frozen=True)
class Spec:
    owner: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Fit:
    """A version that has been checked against the caller's tensors."""

    version: Version
    layout: dict[str, Spec]
    binding: Binding
    local: set[str]
    """The untied tensors that are not to be written."""
    unused: list[str]


ChangeOf = Callable[[str, Slot], Change | None]
"""What becomes of one of the caller's tensors, given the model's untied tensor that it stands for."""


def matches(name: str, pattern: str) -> bool:
    """As the round policy's `exclude`: a pattern covers the whole name, and only `*` is special."""
    first, *parts = pattern.split("*")
    if not parts:
        return name == first
    if not name.startswith(first):
        return False
    rest = name[len(first) :]
    for part in parts[:-1]:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return rest.endswith(parts[-1])


def _same(a: Change | None, b: Change | None) -> bool:
    if a is None or b is None:
        return a is b
    if a.indices is None or b.indices is None:
        same_places = a.indices is b.indices
    else:
        same_places = np.array_equal(a.indices, b.indices)
    return same_places and a.dtype == b.dtype and np.array_equal(a.bits, b.bits)


class Target:
    """An empty dict is given NumPy arrays, and takes on every later layout."""

    def __init__(
        self, weights: Weights, *, partial: bool, subfolder: str | None = None, exclude: Sequence[str] = ()
    ) -> None:
        check_writable(weights)
        self.adopting = weights if isinstance(weights, dict) and not weights else None
        self.unwritten: list[str] = []
        self.unused: list[str] = []
        self._weights = weights
        self._is_fsdp = uses_fsdp(weights)
        self._subfolder = subfolder
        self._partial = partial
        self._exclude = exclude
        self._layout: dict[str, Spec] = {}
        self._placed: list[Placed] = []
        self._sentinel: Sentinel | None = None
        self._devices: list[Callable[[], None]] = []
        self._warned: tuple[list[str], list[str]] = ([], [])

    def is_readable(self) -> bool:
        """Whether the weights still seem to hold what was last written."""
        return not self._sentinel or self._sentinel.is_readable()

    def stage(self, update: Update, read_file: Callable[[str], bytes]) -> Callable[[], None]:
        """Returns what writes the update. One that is not complete must follow the last that was written."""
        layout, changes = None, update.changes
        if update.complete:
            layout = {
                name: Spec(owner, changes[owner].dtype, changes[owner].bits.shape)
                for name, owner in update.owners.items()
            }
            if self.adopting is not None:
                return partial(self._adopt, self.adopting, update.tensors(to_numpy), layout)
        return self.stage_fit(self.fit(update.version, layout, read_file), lambda owner, _: changes.get(owner))

    def fit(self, version: Version, layout: dict[str, Spec] | None, read_file: Callable[[str], bytes]) -> Fit:
        """With no layout, the version is to be a patch on the last that was written."""
        is_patch = layout is None
        placed = self._placed if layout is None else self._place(layout, version)
        layout = self._layout if layout is None else layout
        if is_patch and self._is_fsdp:
            # Its state_dict() puts the shards back in place of whole parameters.
            check_writable(self._weights)
        if is_patch and self._sentinel and not self._sentinel.is_patchable():
            raise LayoutMismatchError("The weights no longer hold the version that the update would patch.")
        binding = bind(placed, writing=True)
        local = {spec.owner for name, spec in layout.items() if any(matches(name, each) for each in self._exclude)}
        unused = self._check(version.model, binding, layout, local)
        for each in placed:
            config = folder_of(each.file or MAIN) + (each.part.config_name or "")
            if config in version.files:
                each.part.check_config(read_file(config))
        return Fit(version, layout, binding, local, unused)

    def stage_fit(self, fit: Fit, change_of: ChangeOf) -> Callable[[], None]:
        binding = fit.binding
        writes = self._stage_in_place(fit, change_of)
        # A reader's kernels may outlast its `with` block, and the next reader may use any stream.
        devices = [synchronizer(device) for device in {slot.device for slot in binding.slots.values()}]

        def write() -> None:
            for step in (*devices, *writes, *devices):
                step()
            self._layout, self._placed, self._devices = fit.layout, binding.placed, devices
            self._sentinel = Sentinel(self._weights, binding.tensors)
            self.unwritten, self.unused = list(binding.unbound), fit.unused

        return write

    def synchronize(self) -> None:
        """Waits for the devices that were last written to."""
        for wait in self._devices:
            wait()

    def warn_of_gaps(self, model: str) -> None:
        """Once for each change in what is left out."""
        if self._warned == (self.unwritten, self.unused):
            return
        self._warned = (self.unwritten, self.unused)
        if self.unwritten:
            warn(f"{quote(model)} has nothing for {listed(map(quote, self.unwritten))}, which stay as they are.")
        if self.unused:
            warn(f"These weights have no place for {listed(map(quote, self.unused))} of {quote(model)}.")

    def _place(self, layout: dict[str, Spec], version: Version) -> list[Placed]:
        shapes = {name: spec.shape for name, spec in layout.items()}
        binder = Binder(self._weights, self._subfolder)
        if self._partial and isinstance(self._weights, Mapping) and self._subfolder is None:
            # Which of its tensors are written, a partial dict says by their very names.
            routes = {name: Route((name,)) for name in shapes if name in self._weights}
            return [Placed(binder.flat, None, shapes, Match(routes))]
        return binder.place(shapes, version.files)

    def _adopt(self, adopting: dict[str, Any], arrays: dict[str, Any], layout: dict[str, Spec]) -> None:
        adopting.clear()
        adopting.update(arrays)
        self._layout = layout
        self._placed = Binder(adopting).place({name: spec.shape for name, spec in layout.items()}, ())
        self._sentinel = Sentinel(adopting, [arrays])

    def _stage_in_place(self, fit: Fit, change_of: ChangeOf) -> list[Callable[[], None]]:
        slots, layout = fit.binding.slots, fit.layout
        kept = {slot.memory for name, slot in slots.items() if layout[name].owner in fit.local}
        suppliers: dict[Hashable, str] = {}
        writes = []
        for name, slot in slots.items():
            if slot.memory in kept:
                continue
            change = change_of(layout[name].owner, slot)
            first = suppliers.setdefault(slot.memory, name)
            if first == name and change:
                writes.append(slot.stage(change))
            elif layout[first].owner != layout[name].owner and not _same(change_of(layout[first].owner, slot), change):
                raise LayoutMismatchError(
                    f"Tensors {quote(first)} and {quote(name)} are tied here, but differ in version "
                    f"{fit.version.seq} of {quote(fit.version.model)}. Untie them."
                )
        return writes

    def _check(self, model: str, binding: Binding, layout: dict[str, Spec], local: set[str]) -> list[str]:
        """Returns the model's tensors that go unused. Any name of a tied group stands for the group, on either side."""
        slots = binding.slots
        shared = list(slots)
        taken = {layout[name].owner for name in shared} | local
        missing = [name for name in binding.lacking if layout[name].owner not in taken]
        unexpected = list(binding.unbound)
        pairs = [(quote(name), slots[name], layout[name]) for name in shared if layout[name].owner not in local]
        shapes = [
            f"{name} has shape {list(slot.shape)}, not {list(spec.shape)}"
            for name, slot, spec in pairs
            if slot.shape != spec.shape
        ]
        dtypes = [
            f"{name} is {slot.dtype}, which cannot hold {spec.dtype}"
            for name, slot, spec in pairs
            if not slot.converts(spec.dtype)
        ]
        differences = [listed(shapes), listed(dtypes)]
        if not self._partial or not shared:
            differences += [
                f"{label} {listed(map(quote, names))}"
                for label, names in (("missing", missing), ("unexpected", unexpected))
                if names
            ]
        if any(differences):
            remedy = "Build the same model."
            if shared and not (shapes or dtypes or unexpected):
                remedy = "Build the same model, or if these are meant to be a part of it, pass partial=True."
            elif unexpected and isinstance(self._weights, Mapping):
                remedy = "Build the same model. If its library saves other names, give the module itself."
            raise error_of(
                "shape_mismatch" if shapes else "layout_mismatch",
                f"These weights do not fit {quote(model)}: {'; '.join(filter(None, differences))}. {remedy}",
                details={"missing": missing, "unexpected": unexpected},
            )
        return missing + [name for name in binding.spare if layout[name].owner not in taken]
