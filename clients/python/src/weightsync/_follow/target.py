"""Fits updates to the caller's tensors: everything is checked and staged before anything is written."""

import os
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._control.frames import Layout
from .._errors import BadArgumentError, LayoutMismatchError, error_of, listed, quote, warn
from .._libraries.binding import Binder, Binding, Placed, bind
from .._libraries.part import Match, Route, Tensors
from .._libraries.settings import Agreement
from .._patches.sums import Sums
from .._records import Version
from .._tensors.change import Array, Change
from .._tensors.dtypes import WIDE_FLOATS
from .._tensors.names import SCALE, layer_of, matches
from .._tensors.numpy import numpy_dtype
from .._tensors.region import Region
from .._tensors.slot import Slot
from .._tensors.trees import Shadow, flat, writable
from .._tensors.weights import Weights, slot_of, submodules, synchronize, uses_fsdp
from .tripwire import Tripwire
from .writer import Job, Writer, is_lossy

if TYPE_CHECKING:
    from .._tensors.derived import Derived

_claims: dict["Target", Tripwire] = {}
"""The tensors of this process's followers."""
_claiming = threading.Lock()
os.register_at_fork(before=_claiming.acquire, after_in_parent=_claiming.release, after_in_child=_claiming.release)
os.register_at_fork(after_in_child=_claims.clear)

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


@dataclass(frozen=True)
class FitOptions:
    """The keyword arguments that `follow` and `load` share."""

    partial: bool
    subfolder: str | None
    adapter: str | None
    may_differ: Sequence[str]


@dataclass
class _Update:
    """A version that has been checked against the caller's tensors, and what has come of it so far."""

    offered: Offered
    binding: Binding
    firsts: dict[str, str]
    """For each tensor to write, the first that shares its memory, through which it is written."""
    needs: list[Need]
    unused: list[str]
    tripwire: Tripwire
    adopted: dict[str, Any] | None
    changes: dict[tuple[str, Region | None], list[Change]] = field(default_factory=dict)

    def jobs(self) -> dict[str, Job]:
        slots, layout = self.binding.slots, self.offered.layout
        changes = {name: self.changes.get((owner, region), []) for name, owner, region, _ in self.needs}
        return {name: (slots[name], layout[name].dtype, its) for name, its in changes.items()}


def _torn_from_scales(binding: Binding, layout: Layout, missing: list[str]) -> list[str]:
    """A quantised weight means something only whole, and with the scales that were made for it."""
    slots, left = binding.slots, [*binding.unbound, *missing]
    cast = {name for name, slot in slots.items() if slot.dtype.startswith("F8") and slot.dtype != layout[name].dtype}
    if not left and not cast:
        return []
    apart, scaled = ({name[: at.start()] for name in each if (at := SCALE.search(name))} for each in (left, slots))
    matrices = (name for name, slot in slots.items() if len(slot.shape) > 1 and slot.dtype not in ("I64", "BOOL"))
    narrow = [name for name in matrices if not {slots[name].dtype, layout[name].dtype} <= set(WIDE_FLOATS)]
    torn = [name for name in narrow if layer_of(name) in (apart | scaled if name in cast else apart)]
    # In another of torchao's forms it has other names, and is left over on both sides.
    unlike = {layer_of(name) for name in left if "_weight_as_" in name} & set(map(layer_of, missing))
    torn += [name for name in binding.unbound if layer_of(name) in unlike]
    return [f"{quote(name)} is quantised on one side, and cannot go without its own scales" for name in torn]


class Target:
    """An update goes through `fit`, `take`, `stage`, `write` and `settle`, of which only the last two use a device.

    An empty dict is given NumPy arrays, and takes on every later layout.
    """

    def __init__(self, weights: Weights, options: FitOptions) -> None:
        weights = writable(weights)
        self._binder = Binder(weights, options.subfolder, options.adapter)
        self._agreement = Agreement(options.may_differ)
        own = self._own_tensors()
        self._all = Tripwire(weights, [] if options.partial else own)
        self.has_settings = self._binder.folder is not None
        self.adopting = weights if isinstance(weights, dict) and not weights else None
        self.is_fsdp = uses_fsdp(weights)
        self.unwritten: list[str] = []
        self.unused: list[str] = []
        self._weights, self._partial, self._subfolder = weights, options.partial, options.subfolder
        self._writer = Writer()
        self._update: _Update | None = None
        self._layout: Layout = {}
        self._placed: list[Placed] = []
        self._written: Collection[str] = ()
        self._written_as: list[str] = []
        """The caller's names for those."""
        self._tripwire: Tripwire | None = None
        self._devices: set[Hashable] = set()
        self._warned: tuple[list[str], list[str]] = ([], [])
        self._derived: Derived | None = None
        self._unsettled: list[Tensors] = []

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Around a follower's start. Each version says which tensors are its own, and before one has, all are."""
        with _claiming:
            _claims[self] = nothing = Tripwire({}, [])
        yield
        if _claims.get(self) is nothing:
            self._claim(self._all)

    def release(self) -> None:
        with _claiming:
            _claims.pop(self, None)

    def is_readable(self) -> bool:
        """Whether the weights still seem to hold what was last written."""
        return not self._tripwire or not self._tripwire.is_tripped()

    def fit(self, offered: Offered) -> list[Need]:
        version, layout, is_complete, files, exclude = offered
        weights, adopted, self._update = self._weights, None, None
        if is_complete and self.adopting is not None:
            # Memory that is never touched, as that made for a tied name, costs nothing.
            made = {name: np.empty(spec.shape, numpy_dtype(spec.dtype)) for name, spec in layout.items()}
            weights = adopted = {name: made[spec.owner] for name, spec in layout.items()}
        elif self.is_fsdp:
            # Its state_dict() puts the shards back in place of whole parameters.
            self._own_tensors()
        placed = self._placed if not is_complete and layout == self._layout else self._place(weights, layout, version)
        binding = bind(placed, writing=True)
        local = {spec.owner for each in exclude for name, spec in layout.items() if matches(name, each)}
        unused = self._check(version.model, binding, layout, local)
        self._agreement.check(version.model, self._binder.checks(binding), files, bool(unused or binding.unbound))
        tripwire = Tripwire(weights, binding.tensors)
        self._claim(tripwire)
        slots, by_memory = binding.slots, dict[Hashable, str]()
        kept = {slot.memory for name, slot in slots.items() if layout[name].owner in local}
        firsts = {name: by_memory.setdefault(s.memory, name) for name, s in slots.items() if s.memory not in kept}
        written = [(name, slots[name], layout[name]) for name in by_memory.values()]
        needs = [Need(name, spec.owner, slot.region, is_lossy(slot, spec.dtype)) for name, slot, spec in written]
        self._update = _Update(offered, binding, firsts, needs, unused, tripwire, adopted)
        return needs

    def take(self, deliveries: Iterable[Delivery]) -> None:
        assert self._update
        for name, region, change in deliveries:
            if self._update.adopted is None:
                self._update.changes.setdefault((name, region), []).append(change)
            else:
                # Nobody sees those arrays yet, so the model need not be in memory twice.
                self._update.binding.slots[name].write([change])

    def stage(self, sums: Sums) -> None:
        assert self._update
        version, layout = self._update.offered[:2]
        for name, first in self._update.firsts.items():
            (one, dtype, _), (other, other_dtype, _) = layout[first], layout[name]
            if one != other and (dtype != other_dtype or not np.array_equal(sums[one], sums[other])):
                raise LayoutMismatchError(
                    f"Tensors {quote(first)} and {quote(name)} are tied here, but differ in version "
                    f"{version.seq} of {quote(version.model)}. Untie them."
                )
        for slot, _, changes in self._update.jobs().values():
            if changes:
                slot.check(changes)

    def write(self, sums: Sums) -> list[tuple[Need, Array | bool]]:
        """Returns what `Writer` says of each tensor."""
        assert self._update
        if (stale := self._update).tripwire.has_moved():
            # A reader replaced some while the update waited for the lock.
            self.fit(stale.offered)
            self._update.changes = stale.changes
            self.stage(sums)
        update, self._update = self._update, None
        self._devices = {slot.device for slot in update.binding.slots.values()}
        # A reader's kernels may outlast its `with` block, and the next reader may use any stream.
        self.synchronize()
        if (not self._derived or self._placed is not update.binding.placed) and (modules := submodules(self._weights)):
            from .._tensors.derived import Derived

            self._derived = Derived(modules, update.binding.tensors)
        if self._derived:
            self._derived.before_write(update.binding.tensors)
        found, self._unsettled = self._writer.write(update.jobs()), update.binding.tensors
        self._layout, self._placed, self._tripwire = update.offered.layout, update.binding.placed, update.tripwire
        if self.adopting is not None and update.adopted is not None:
            self.adopting.clear()
            self.adopting.update(update.adopted)
            self._placed = self._place(self.adopting, self._layout, update.offered.version)
            self._tripwire = Tripwire(self.adopting, [self.adopting])
        self._written, self.unwritten, self.unused = update.firsts, list(update.binding.unbound), update.unused
        self._written_as = [update.binding.sources[name][0] for name in update.firsts]
        return [(need, found[need.name]) for need in update.needs]

    def settle(self) -> None:
        """Once the sums have shown that the tensors hold the version."""
        assert self._tripwire
        if self._derived:
            self._derived.refresh(self._unsettled)
        if isinstance(self._weights, Shadow):
            self._weights.install(self._written_as)
        self._unsettled = []
        self.synchronize()
        self._tripwire.arm()

    def written_slots(self) -> dict[str, Slot]:
        """By the model's names: the tensors that the last update wrote."""
        return {name: slot for name, slot in bind(self._placed, writing=False).slots.items() if name in self._written}

    def forget(self) -> None:
        """Lets go of the update in hand, and so of the caller's tensors."""
        self._update, self._unsettled = None, []

    def synchronize(self) -> None:
        """Waits for the devices that were last written to."""
        synchronize(self._devices)

    def warn_of_gaps(self, model: str) -> None:
        """Once for each change in what is left out."""
        is_news, self._warned = self._warned != (self.unwritten, self.unused), (self.unwritten, self.unused)
        if is_news and self.unwritten:
            warn(f"{quote(model)} has nothing for {listed(map(quote, self.unwritten))}, which stay as they are.")
        if is_news and self.unused:
            warn(f"These weights have no place for {listed(map(quote, self.unused))} of {quote(model)}.")

    def _own_tensors(self) -> list[Tensors]:
        """Raises if one cannot be written."""
        own = [part.own(True) for part in self._binder.parts]
        for name, tensor in (item for tensors in own for item in tensors.items()):
            slot_of(name, tensor)
        return own

    def _claim(self, wanted: Tripwire) -> None:
        with _claiming:
            if self not in _claims or _claims[self].addresses == wanted.addresses:
                return
            if any(each is not self and its.watched() & wanted.addresses for each, its in _claims.items()):
                raise BadArgumentError(
                    "Another follower already writes to these tensors. Close it first, or give each an adapter "
                    "of its own with adapter=."
                )
            _claims[self] = wanted

    def _place(self, weights: Weights, layout: Layout, version: Version) -> list[Placed]:
        shapes = {name: spec.shape for name, spec in layout.items()}
        binder = self._binder if weights is self._weights else Binder(weights, None, None)
        if isinstance(weights, Mapping) and (self.adopting is not None or (self._partial and self._subfolder is None)):
            # Which of its tensors are written, a partial dict says by their very names.
            own = flat(weights)
            routes = {name: Route((name,)) for name in shapes if name in own}
            return [Placed(binder.flat, None, shapes, Match(routes))]
        return binder.place(shapes, version.files)

    def _check(self, model: str, binding: Binding, layout: Layout, local: set[str]) -> list[str]:
        """Returns the model's tensors that go unused. Any name of a tied group stands for the group, on either side."""
        slots = binding.slots
        taken = {layout[name].owner for name in slots} | local
        missing = [name for name in binding.lacking if layout[name].owner not in taken]
        unexpected = list(binding.unbound)
        shapes, dtypes = [], []
        for name, slot in slots.items():
            owner, dtype, shape = layout[name]
            if owner not in local and slot.shape != shape:
                shapes.append(f"{quote(name)} has shape {list(slot.shape)}, not {list(shape)}")
            if owner not in local and not slot.converts(dtype):
                dtypes.append(f"{quote(name)} is {slot.dtype}, which cannot hold {dtype}")
        dtypes += _torn_from_scales(binding, layout, missing)
        differences = [listed(shapes), listed(dtypes)]
        gaps = {} if self._partial and slots else {"missing": missing, "unexpected": unexpected}
        differences += [f"{label} {listed(map(quote, names))}" for label, names in gaps.items() if names]
        if any(differences):
            remedy = "Build the same model."
            if slots and not (shapes or dtypes or unexpected):
                remedy = "Build the same model, or if these are meant to be a part of it, pass partial=True."
            elif unexpected and isinstance(self._weights, Mapping):
                remedy = "Build the same model. If its library saves other names, give the module itself."
            raise error_of(
                "shape_mismatch" if shapes else "layout_mismatch",
                f"These weights do not fit {quote(model)}: {'; '.join(filter(None, differences))}. {remedy}",
                details={"missing": missing, "unexpected": unexpected},
            )
        return missing + [name for name in binding.spare if layout[name].owner not in taken]
