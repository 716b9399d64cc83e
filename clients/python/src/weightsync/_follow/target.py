"""Fits updates to the caller's tensors: everything is checked and staged before anything is written."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._control.frames import Layout
from .._errors import LayoutMismatchError, error_of, listed, quote, warn
from .._libraries.binding import Binder, Binding, Placed, bind
from .._libraries.part import Match, Route
from .._patches.sums import Sums
from .._records import Version
from .._tensors.change import Array, Change
from .._tensors.names import MAIN, folder_of, matches
from .._tensors.numpy import numpy_dtype
from .._tensors.region import Region
from .._tensors.slot import Slot
from .._tensors.weights import Weights, check_writable, synchronize, uses_fsdp
from .tripwire import Tripwire
from .writer import Job, Writer, is_lossy

Delivery = tuple[str, Region | None, Change]
"""A change to one of the model's untied tensors, or to a region of it."""


class Offered(NamedTuple):
    version: Version
    layout: Layout
    is_complete: bool
    files: Mapping[str, bytes]
    """Those that the caller's library may have to agree with."""
    exclude: Sequence[str]
    """Patterns of the tensors that are not to be written."""


class Need(NamedTuple):
    """One of the caller's tensors, under the model's name for it."""

    name: str
    owner: str
    region: Region | None
    is_lossy: bool


class _Fit(NamedTuple):
    """A version that has been checked against the caller's tensors."""

    offered: Offered
    binding: Binding
    slots: dict[str, Slot]
    """Those to write. Of several that share their memory, only the first."""
    twins: list[tuple[str, str]]
    """Each of the others, after that first."""
    unused: list[str]
    tripwire: Tripwire
    adopted: dict[str, Any] | None


def _needs(fit: _Fit) -> list[Need]:
    layout = fit.offered.layout
    return [
        Need(name, layout[name].owner, slot.region, is_lossy(slot, layout[name].dtype))
        for name, slot in fit.slots.items()
    ]


class Target:
    """An update goes through `fit`, `take`, `stage` and `write`, of which only the last uses a device.

    An empty dict is given NumPy arrays, and takes on every later layout.
    """

    def __init__(self, weights: Weights, *, partial: bool, subfolder: str | None = None) -> None:
        check_writable(weights)
        self.adopting = weights if isinstance(weights, dict) and not weights else None
        self.unwritten: list[str] = []
        self.unused: list[str] = []
        self._weights = weights
        self.is_fsdp = uses_fsdp(weights)
        self._subfolder = subfolder
        self._partial = partial
        self._writer = Writer()
        self._layout: Layout = {}
        self._placed: list[Placed] = []
        self._written: set[str] = set()
        self._tripwire: Tripwire | None = None
        self._devices: set[Hashable] = set()
        self._warned: tuple[list[str], list[str]] = ([], [])
        self._fit: _Fit | None = None
        self._changes: dict[tuple[str, Region | None], list[Change]] = {}
        self._jobs: dict[str, Job] = {}
        self._sums: Sums = {}

    def is_readable(self) -> bool:
        """Whether the weights still seem to hold what was last written."""
        return not self._tripwire or not self._tripwire.is_tripped()

    def fit(self, offered: Offered) -> list[Need]:
        version, layout, is_complete, files, exclude = offered
        self.forget()
        weights, adopted = self._weights, None
        if is_complete and self.adopting is not None:
            made = {
                name: np.empty(shape, numpy_dtype(dtype)) for name, (of, dtype, shape) in layout.items() if of == name
            }
            weights = adopted = {name: made[spec.owner] for name, spec in layout.items()}
        elif self.is_fsdp:
            # Its state_dict() puts the shards back in place of whole parameters.
            check_writable(weights)
        placed = self._placed if not is_complete and layout == self._layout else self._place(weights, layout, version)
        binding = bind(placed, writing=True)
        local = {spec.owner for each in exclude for name, spec in layout.items() if matches(name, each)}
        unused = self._check(version.model, binding, layout, local)
        for each in placed:
            if each.part.config_name and (config := folder_of(each.file or MAIN) + each.part.config_name) in files:
                each.part.check_config(files[config])
        kept = {slot.memory for name, slot in binding.slots.items() if layout[name].owner in local}
        firsts: dict[Hashable, str] = {}
        pairs = [(firsts.setdefault(slot.memory, name), name) for name, slot in binding.slots.items()]
        pairs = [pair for pair in pairs if binding.slots[pair[0]].memory not in kept] if kept else pairs
        slots = {name: binding.slots[name] for first, name in pairs if first == name}
        twins = [pair for pair in pairs if pair[0] != pair[1]]
        self._fit = _Fit(offered, binding, slots, twins, unused, Tripwire(weights, binding.tensors), adopted)
        return _needs(self._fit)

    def take(self, deliveries: Iterable[Delivery]) -> None:
        assert self._fit
        for name, region, change in deliveries:
            if self._fit.adopted is None:
                self._changes.setdefault((name, region), []).append(change)
            else:
                # Nobody sees those arrays yet, so the model need not be in memory twice.
                self._fit.binding.slots[name].write([change])

    def stage(self, sums: Sums) -> None:
        assert self._fit
        version, layout = self._fit.offered[:2]
        for first, name in self._fit.twins:
            one, other = layout[first], layout[name]
            if one.dtype != other.dtype or not np.array_equal(sums[one.owner], sums[other.owner]):
                raise LayoutMismatchError(
                    f"Tensors {quote(first)} and {quote(name)} are tied here, but differ in version "
                    f"{version.seq} of {quote(version.model)}. Untie them."
                )
        self._sums = sums
        for name, slot in self._fit.slots.items():
            changes = self._changes.get((layout[name].owner, slot.region), [])
            self._jobs[name] = (slot, layout[name].dtype, changes)
            if changes:
                slot.local.check(changes)

    def write(self) -> list[tuple[Need, Array | bool]]:
        """Returns what `Writer` says of each tensor."""
        assert self._fit
        if self._fit.tripwire.has_moved():
            # A reader replaced some while the update waited for the lock.
            changes, sums = self._changes, self._sums
            self.fit(self._fit.offered)
            self._changes = changes
            self.stage(sums)
        fit, jobs = self._fit, self._jobs
        self.forget()
        self._devices = {slot.device for slot in fit.slots.values()}
        # A reader's kernels may outlast its `with` block, and the next reader may use any stream.
        self.synchronize()
        found = self._writer.write(jobs)
        self.synchronize()
        self._layout, self._placed, self._tripwire = fit.offered.layout, fit.binding.placed, fit.tripwire
        if self.adopting is not None and fit.adopted is not None:
            self.adopting.clear()
            self.adopting.update(fit.adopted)
            self._placed = self._place(self.adopting, self._layout, fit.offered.version)
            self._tripwire = Tripwire(self.adopting, [self.adopting])
        self._tripwire.arm()
        self._written = {*fit.slots, *(name for _, name in fit.twins)}
        self.unwritten, self.unused = list(fit.binding.unbound), fit.unused
        return [(need, found[need.name]) for need in _needs(fit)]

    def written_slots(self) -> dict[str, Slot]:
        """By the model's names: the tensors that the last update wrote, and those that are tied to them."""
        return {name: slot for name, slot in bind(self._placed, writing=False).slots.items() if name in self._written}

    def forget(self) -> None:
        """Lets go of the update in hand, and so of the caller's tensors."""
        self._fit, self._changes, self._jobs, self._sums = None, {}, {}, {}

    def synchronize(self) -> None:
        """Waits for the devices that were last written to."""
        synchronize(self._devices)

    def warn_of_gaps(self, model: str) -> None:
        """Once for each change in what is left out."""
        if self._warned == (self.unwritten, self.unused):
            return
        self._warned = (self.unwritten, self.unused)
        if self.unwritten:
            warn(f"{quote(model)} has nothing for {listed(map(quote, self.unwritten))}, which stay as they are.")
        if self.unused:
            warn(f"These weights have no place for {listed(map(quote, self.unused))} of {quote(model)}.")

    def _place(self, weights: Weights, layout: Layout, version: Version) -> list[Placed]:
        shapes = {name: spec.shape for name, spec in layout.items()}
        binder = Binder(weights, self._subfolder)
        if isinstance(weights, Mapping) and (self.adopting is not None or (self._partial and self._subfolder is None)):
            # Which of its tensors are written, a partial dict says by their very names.
            routes = {name: Route((name,)) for name in shapes if name in weights}
            return [Placed(binder.flat, None, shapes, Match(routes))]
        return binder.place(shapes, version.files)

    def _check(self, model: str, binding: Binding, layout: Layout, local: set[str]) -> list[str]:
        """Returns the model's tensors that go unused. Any name of a tied group stands for the group, on either side."""
        slots = binding.slots
        shared = list(slots)
        taken = {layout[name].owner for name in shared} | local
        missing = [name for name in binding.lacking if layout[name].owner not in taken]
        unexpected = list(binding.unbound)
        pairs = [(name, slots[name], layout[name]) for name in shared if layout[name].owner not in local]
        shapes = [
            f"{quote(name)} has shape {list(slot.shape)}, not {list(spec.shape)}"
            for name, slot, spec in pairs
            if slot.shape != spec.shape
        ]
        dtypes = [
            f"{quote(name)} is {slot.dtype}, which cannot hold {spec.dtype}"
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
