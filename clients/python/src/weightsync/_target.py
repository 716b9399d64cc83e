"""Fits updates to the caller's tensors: everything is checked and staged before anything is written."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ._bodies import Update
from ._errors import LayoutMismatchError, error_of, listed, quote
from ._numpy import to_numpy
from ._slot import Change, Slot
from ._weights import Weights, slots_of


@dataclass(frozen=True)
class _Spec:
    owner: str
    dtype: str
    shape: tuple[int, ...]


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

    def __init__(self, weights: Weights, *, partial: bool, exclude: Sequence[str] = ()) -> None:
        slots_of(weights, writing=True)
        self._weights = weights
        self._adopting = weights if isinstance(weights, dict) and not weights else None
        self._partial = partial
        self._exclude = exclude
        self._layout: dict[str, _Spec] = {}

    def stage(self, update: Update) -> Callable[[], None]:
        """Returns what writes the update. One that is not complete must follow the last that was written."""
        layout = self._layout
        if update.complete:
            changes = update.changes
            layout = {
                name: _Spec(owner, changes[owner].dtype, changes[owner].bits.shape)
                for name, owner in update.owners.items()
            }
        steps: list[Callable[[], None]]
        if update.complete and self._adopting is not None:
            adopting, arrays = self._adopting, update.tensors(to_numpy)
            steps = [adopting.clear, lambda: adopting.update(arrays)]
        else:
            steps = self._stage_in_place(update, layout)

        def write() -> None:
            for step in steps:
                step()
            self._layout = layout

        return write

    def _stage_in_place(self, update: Update, layout: dict[str, _Spec]) -> list[Callable[[], None]]:
        # Looked up each time, because `module.to()` replaces the memory.
        slots = slots_of(self._weights, writing=True)
        local = {spec.owner for name, spec in layout.items() if any(matches(name, each) for each in self._exclude)}
        self._check(update.version.model, slots, layout, local)
        kept = {slot.memory for name, slot in slots.items() if name in layout and layout[name].owner in local}
        suppliers: dict[Hashable, str] = {}
        writes = []
        for name, slot in slots.items():
            if name not in layout or slot.memory in kept:
                continue
            change = update.changes.get(layout[name].owner)
            first = suppliers.setdefault(slot.memory, name)
            if first == name and change:
                writes.append(slot.stage(change))
            elif layout[first].owner != layout[name].owner and not _same(
                update.changes.get(layout[first].owner), change
            ):
                raise LayoutMismatchError(
                    f"Tensors {quote(first)} and {quote(name)} are tied here, but differ in version "
                    f"{update.version.seq} of {quote(update.version.model)}. Untie them."
                )
        # A reader's kernels may outlast its `with` block, and the next reader may use any stream.
        barriers = list({slot.device: slot.synchronize for slot in slots.values()}.values())
        return [*barriers, *writes, *barriers]

    def _check(self, model: str, slots: dict[str, Slot], layout: dict[str, _Spec], local: set[str]) -> None:
        """Any name of a tied group stands for the group, on either side."""
        shared = [name for name in slots if name in layout]
        filled = {slots[name].memory for name in shared}
        taken = {layout[name].owner for name in shared} | local
        missing = [name for name, spec in layout.items() if spec.owner not in taken]
        unexpected = [name for name, slot in slots.items() if slot.memory not in filled]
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
            only_names = shared and not shapes and not dtypes
            remedy = "Pass partial=True to take the names in common." if only_names else "Build the same model."
            raise error_of(
                "shape_mismatch" if shapes else "layout_mismatch",
                f"These weights do not fit {quote(model)}: {'; '.join(filter(None, differences))}. {remedy}",
                details={"missing": missing, "unexpected": unexpected},
            )
