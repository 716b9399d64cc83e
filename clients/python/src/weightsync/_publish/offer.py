"""What a publish or a contribution sends of the caller's weights."""

import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._control.frames import Layout
from .._errors import BadArgumentError, LayoutMismatchError, listed, quote, warn
from .._libraries.binding import Binder, Binding, Placed, bind, place
from .._libraries.part import Match, Part, Tensors
from .._libraries.settings import Check
from .._patches.sums import source_of, sums_of
from .._tensors.names import MAIN, file_of, folder_of, is_variant, is_wrapped
from .._tensors.slot import Slot
from .._tensors.trees import flat
from .._tensors.weights import Weights, is_mapping, is_pipeline, submodules

_MANIFEST = "weightsync-tree.json"

_matches: "WeakKeyDictionary[Any, tuple[object, list[tuple[int, str | None, Any, Match]]]]" = WeakKeyDictionary()
"""Each object's last pairing, which can take as long as loading it. It must not refer to the object."""
_configs: "WeakKeyDictionary[Any, dict[str | None, tuple[object, dict[str, bytes]]]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Head:
    layout: Layout
    companions: list[str]
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Those that hold settings."""

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.layout.items()}

    def owner(self, name: str) -> str:
        return self.layout[name].owner

    def converted(self, tensors: Tensors) -> tuple[dict[str, Slot], set[str]]:
        """Those of its tensors that Transformers holds under these other names, and the names that went into them."""
        if "config.json" not in self.files or "transformers" not in sys.modules or tensors.keys() <= self.layout.keys():
            return {}, set()
        from .._libraries.transformers import fused_routes

        routes = fused_routes(self.files["config.json"], tuple(self.shapes.items()))
        found = {name: route for name, route in routes.items() if all(each in tensors for each in route.names)}
        used = {name for route in found.values() for name in route.names}
        return {name: route.slot(tensors) for name, route in found.items()}, used


@dataclass
class Offer:
    slots: dict[str, Slot]
    keeps_rest: bool = False
    """All that the head has beyond `slots` is what the caller's library would not load."""
    variants: dict[str, str] = field(default_factory=dict)
    """The dtypes of the tensors that repeat others in a narrower one."""
    files: Callable[[], dict[str, bytes]] = dict
    checks: Callable[[], list[Check]] = list
    sources: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    modules: list[Any] = field(default_factory=list)

    def buffers(self) -> set[str]:
        held = {id(tensor) for module in self.modules for tensor in module._buffers.values()}
        return {name for name, (_, tensor) in self.sources.items() if id(tensor) in held}

    def kept_wide(self, cast: str) -> list[str]:
        """Patterns of the tensors that the model's library would keep in f32 if it loaded the rest as `cast`."""
        declared: set[str] = set()
        for module in (each for each in self.modules if hasattr(type(each), "_keep_in_fp32_modules")):
            # Transformers has a list for both narrow floats and one for f16, and Diffusers one for both.
            strict = getattr(module, "_keep_in_fp32_modules_strict", None)
            is_both = cast == "F16" or not hasattr(module, "_keep_in_fp32_modules_strict")
            declared.update(strict or (), (is_both and module._keep_in_fp32_modules) or ())
        pattern = re.compile("|".join(each.replace("*", ".*") for each in declared))
        kept = (name for name, (ours, _) in self.sources.items() if declared and cast != "F32" and pattern.search(ours))
        return sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in kept})


def saved_files(save: Callable[[Path], object], under: str = "") -> dict[str, bytes]:
    """What `save` writes, less any weights."""
    with tempfile.TemporaryDirectory(prefix="weightsync-") as scratch:
        save(Path(scratch))
        paths = [path for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
        wanted = [path for path in paths if path.suffix != ".safetensors" and path.name != "pytorch_model.bin"]
        return {under + path.relative_to(scratch).as_posix(): path.read_bytes() for path in wanted}


def _place(binder: Binder, weights: Weights, head: Head, subfolder: str | None) -> list[Placed]:
    if not binder.folder:
        return binder.place(head.shapes, head.companions)
    parts = [binder.flat, *binder.folder.parts]

    def key_of(used: Iterable[int]) -> object:
        own = [[(name, tensor.shape) for name, tensor in parts[at].tensors(False).items()] for at in used]
        return (
            own,
            binder.adapters,
            head.shapes,
            "config.json" in head.companions,
            subfolder,
            [type(part) for part in parts],
        )

    key, known = _matches.get(weights, (None, []))
    if not known or known[-1][0] >= len(parts) or key != key_of(each[0] for each in known):
        placed = binder.place(head.shapes, head.companions)
        known = [(parts.index(each.part), each.file, each.shapes, each.match) for each in placed]
        _matches[weights] = (key_of(each[0] for each in known), known)
    return [Placed(parts[at], file, shapes, match) for at, file, shapes, match in known]


def _equal(a: Slot, b: Slot) -> bool:
    """Of shards, each rank compares its own. If they come to differ over it, the call is refused."""
    if (a.dtype, a.shape, a.region) != (b.dtype, b.shape, b.region):
        return False
    whole = [source_of("a", a.local, a.dtype), source_of("b", b.local, b.dtype)]
    starts = [each._replace(stop=min(each.stop, 1024)) for each in whole]
    return all(np.array_equal(sums["a"], sums["b"]) for sums in map(sums_of, (starts, whole)))


def _trained_elsewhere(binding: Binding) -> list[str]:
    return [name for each, used in zip(binding.placed, binding.tensors) for name in each.part.trained_elsewhere(used)]


def _saved_config(part: Part, under: str) -> dict[str, bytes]:
    """Saving takes longer than all else that a step does to find its tensors, so it is done when settings change."""
    if not (known := part.settings()):
        return saved_files(part.save_config, under)
    model, settings = known
    saved = _configs.setdefault(model, {})
    if saved.get(part.adapter, (None,))[0] != (settings, under):
        saved[part.adapter] = ((settings, under), saved_files(part.save_config, under))
    return saved[part.adapter][1]


def _config_files(binder: Binder, placed: list[Placed], is_whole: bool = False) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    folder = binder.folder
    if folder and folder.save_rest and all(folder_of(each.file or MAIN) == each.part.folder for each in placed):
        files |= saved_files(folder.save_rest)
    facts: dict[str, Any] = {}
    for each in placed if folder else ():
        files |= _saved_config(each.part, folder_of(each.file or MAIN))
        if not each.file and each.part.weights_name != "model.safetensors":
            facts[MAIN] = {"path": each.part.weights_name}
    manifest = json.dumps(({"whole": True} if is_whole else {}) | {"files": facts}).encode()
    return files | ({_MANIFEST: manifest} if facts or is_whole else {})


def _first_offer(binder: Binder, weights: Weights) -> tuple[Offer, Binding]:
    try:
        binding = bind(binder.place_anew(), writing=False)
        unsaved = [*binding.unbound, *binding.lacking, *_trained_elsewhere(binding)]
        if not unsaved and (binder.folder or not is_pipeline(weights)):
            return Offer(
                binding.slots, files=lambda: _config_files(binder, binding.placed, bool(binder.folder))
            ), binding
        cause = f"its library would not save {listed(map(quote, unsaved)) or 'all of it'}"
    except Exception as error:
        if not binder.folder or isinstance(error, BadArgumentError):
            raise
        cause = f"its library's names for it could not be worked out ({error})"
    warn(f"The model goes under its names in memory, which modules can follow, but a mirror will not load: {cause}.")
    tensors = binder.flat.tensors(False)
    binding = bind([place(binder.flat, None, binder.flat.saved(tensors))], writing=False)
    return Offer(binding.slots), binding


def _next_offer(binder: Binder, weights: Weights, binding: Binding, head: Head) -> Offer:
    placed = binding.placed
    if binding.unbound and not binder.folder:
        slots, used = head.converted(binder.flat.tensors(False))
        binding.slots |= slots
        binding.unbound = {name: slot for name, slot in binding.unbound.items() if name not in used}
    if stale := _trained_elsewhere(binding):
        raise LayoutMismatchError(
            f"The model holds an adapter, but {listed(map(quote, stale))} can be trained too, and would not travel. "
            "Freeze them, or name them in modules_to_save and pass new_layout=True."
        )
    # A copy of a state dict, as on the way to the CPU, has lost its ties.
    matrices = [slot for slot in binding.slots.values() if len(slot.shape) > 1] if is_mapping(weights) else []
    extra = {name: slot for name, slot in binding.unbound.items() if not any(_equal(slot, each) for each in matrices)}
    variants = bind(list(binder.variants(placed, head.shapes)), writing=False).slots
    given = {head.owner(name) for name in binding.slots}
    fits = not extra and all(head.owner(name) in given for name in binding.lacking)
    files = {file_of(name) for name in binding.slots}
    has_rest = any(head.owner(name) not in given and file_of(name) in files for name in head.layout)

    if placed[0].part is binder.flat and binder.folder:
        # The head was a dict's. A config goes with it only if the library can load those names.
        lone = binder.folder.parts[0]
        if binder.folder.save_rest or lone.adapter or any(map(is_wrapped, binding.slots)):
            warn("The model has the names in memory, so a mirror will not load. Publish once with new_layout=True.")
            placed = []
        else:
            placed = [replace(placed[0], part=lone)]
    if spare := [name for name in binding.spare if head.owner(name) not in given]:
        warn(f"These weights lack {listed(map(quote, spare))}, which the model keeps as they are.")
    # The config of a part of a model would not describe the whole.
    placed = placed if fits and not spare else []
    return Offer(
        binding.slots | extra | variants,
        keeps_rest=fits and has_rest,
        variants={name: head.layout[name].dtype for name in binding.slots | variants if is_variant(file_of(name))},
        files=lambda: _config_files(binder, placed) if placed else {},
    )


def warn_of_wrappers(names: Iterable[str]) -> None:
    if wrapped := next(filter(is_wrapped, names), None):
        cause = f"Names such as {quote(wrapped)} keep their wrapper's prefix, which a library will not find in a mirror"
        warn(f"{cause}. Give the module in place of its state_dict().")


def offer_of(weights: Weights, head: Head | None, subfolder: str | None, adapter: str | None) -> Offer:
    """Under the head's names, or with none, under those that the weights' library would save."""
    binder = Binder(weights, subfolder, adapter)
    # The binder lasts for this one call, in which the tensors stay the same.
    for part in {binder.flat, *binder.parts}:
        part.tensors = cache(part.tensors)
    if not binder.folder and not binder.flat.tensors(False):
        raise BadArgumentError("There are no tensors to publish.")
    if head:
        binding = bind(_place(binder, weights, head, subfolder), writing=False)
        offer = _next_offer(binder, weights, binding, head)
    else:
        offer, binding = _first_offer(binder, weights)
    offer.sources, offer.modules, offer.checks = binding.sources, submodules(weights), lambda: binder.checks(binding)
    if offer.modules:
        from .._tensors.derived import to_saved_form

        to_saved_form(offer.modules, binding.tensors)
    if isinstance(weights, Mapping):
        if skipped := [name for name, value in flat(weights).items() if not hasattr(value, "shape")]:
            warn(f"Left out extra state that is no tensor: {listed(map(quote, skipped))}.")
        warn_of_wrappers(offer.slots)
    return offer
