"""What a publish or a contribution sends of the caller's weights."""

import json
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ._binding import Binder, Binding, Placed, bind, place
from ._errors import BadArgumentError, LayoutMismatchError, listed, quote
from ._names import MAIN, file_of, folder_of, is_variant, is_wrapped
from ._part import Match, Tensors
from ._records import VersionRef, parse_version
from ._slot import Slot
from ._warnings import warn
from ._weights import Weights, is_mapping, is_pipeline

_MANIFEST = "weightsync-tree.json"

_matches: "weakref.WeakKeyDictionary[Any, tuple[object, list[tuple[int, str | None, Any, Match]]]]" = (
    weakref.WeakKeyDictionary()
)
"""Each object's last pairing, which can take as long as loading it. It must not refer to the object."""


@dataclass(frozen=True)
class Head:
    specs: dict[str, dict[str, Any]]
    companions: list[str]
    version: VersionRef

    @staticmethod
    def of(layout: dict[str, Any]) -> "Head":
        """From the reply of the daemon's `layout` route."""
        specs, version = {spec["name"]: spec for spec in layout["tensors"]}, layout["version"]
        return Head(specs, version["files"], parse_version(VersionRef, version))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(spec["shape"]) for name, spec in self.specs.items()}

    def owner(self, name: str) -> str:
        return str(self.specs[name].get("tiedTo") or name)


@dataclass
class Offer:
    slots: dict[str, Slot]
    keeps_rest: bool = False
    """All that the head has beyond `slots` is what the caller's library would not load."""
    variants: dict[str, str] = field(default_factory=dict)
    """The dtypes of the tensors that repeat others in a narrower one."""
    files: Callable[[], dict[str, bytes]] = dict


def saved_files(save: Callable[[Path], object], under: str = "") -> dict[str, bytes]:
    """What `save` writes, less any weights."""
    with tempfile.TemporaryDirectory(prefix="weightsync-") as scratch:
        save(Path(scratch))
        paths = [path for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
        wanted = [path for path in paths if path.suffix != ".safetensors" and path.name != "pytorch_model.bin"]
        return {under + path.relative_to(scratch).as_posix(): path.read_bytes() for path in wanted}


def _place(binder: Binder, weights: Weights, tensors: Tensors, head: Head, subfolder: str | None) -> list[Placed]:
    if not binder.folder:
        return binder.place(head.shapes, head.companions)
    parts = [binder.flat, *binder.folder.parts]
    own = tuple((name, tuple(tensor.shape)) for name, tensor in tensors.items())
    key = (
        own,
        tuple(head.shapes.items()),
        "config.json" in head.companions,
        subfolder,
        tuple(type(part) for part in parts),
    )
    known = _matches.get(weights)
    if known and known[0] == key:
        return [Placed(parts[at], file, shapes, match) for at, file, shapes, match in known[1]]
    placed = binder.place(head.shapes, head.companions)
    _matches[weights] = (key, [(parts.index(each.part), each.file, each.shapes, each.match) for each in placed])
    return placed


def _equal(a: Slot, b: Slot) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    # Of shards, each rank compares its own. If they come to differ over it, the call is refused.
    a, b = (getattr(each, "local", each) for each in (a, b))
    if a.shape != b.shape:
        return False
    pairs = zip(a.chunks(a.dtype), b.chunks(b.dtype), strict=True)
    return all(np.array_equal(first.view(np.uint8), second.view(np.uint8)) for first, second in pairs)


def _trained_elsewhere(binding: Binding) -> list[str]:
    return [
        name
        for each, used in zip(binding.placed, binding.tensors, strict=True)
        for name in each.part.trained_elsewhere(used)
    ]


def _config_files(binder: Binder, placed: list[Placed], manifest: dict[str, Any]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    folder = binder.folder
    if folder and folder.save_rest and all(folder_of(each.file or MAIN) == each.part.folder for each in placed):
        files |= saved_files(folder.save_rest)
    facts = manifest.setdefault("files", {})
    for each in placed if folder else ():
        files |= saved_files(each.part.save_config, folder_of(each.file or MAIN))
        if not each.file and each.part.weights_name != "model.safetensors":
            facts.setdefault(MAIN, {})["path"] = each.part.weights_name
    return files | ({_MANIFEST: json.dumps(manifest).encode()} if facts or manifest.get("whole") else {})


def _first_offer(binder: Binder, weights: Weights) -> Offer:
    try:
        binding = bind(binder.place_anew(), writing=False)
        unsaved = [*binding.unbound, *binding.lacking, *_trained_elsewhere(binding)]
        if not unsaved and (binder.folder or not is_pipeline(weights)):
            return Offer(
                binding.slots, files=lambda: _config_files(binder, binding.placed, {"whole": bool(binder.folder)})
            )
        cause = f"its library would not save {listed(map(quote, unsaved)) or 'all of it'}"
    except Exception as error:
        if not binder.folder:
            raise
        cause = f"its library's names for it could not be worked out ({error})"
    warn(f"The model goes under its names in memory, which modules can follow, but a mirror will not load: {cause}.")
    tensors = binder.flat.tensors(False)
    return Offer(bind([place(binder.flat, None, binder.flat.saved(tensors))], writing=False).slots)


def _next_offer(binder: Binder, weights: Weights, placed: list[Placed], head: Head) -> Offer:
    binding = bind(placed, writing=False)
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
    has_rest = any(head.owner(name) not in given and file_of(name) in files for name in head.specs)

    is_flat = placed[0].part is binder.flat
    # A head that has wrappers' prefixes keeps them, for its followers' sake. Its folder is written without them.
    routes = placed[0].match.routes.items()
    unwrapping = not is_mapping(weights) and any(is_wrapped(name) and name not in route.names for name, route in routes)
    manifest = {"files": {MAIN: {"unwrap": True}}} if unwrapping else {}
    if is_flat and binder.folder:
        lone = binder.folder.parts[0]
        if binder.folder.save_rest or lone.weights_name.startswith("adapter"):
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
        variants={name: head.specs[name]["dtype"] for name in binding.slots | variants if is_variant(file_of(name))},
        files=lambda: _config_files(binder, placed, manifest) if placed else {},
    )


def offer_of(weights: Weights, head: Head | None, subfolder: str | None) -> Offer:
    """Under the head's names, or with none, under those that the weights' library would save."""
    binder = Binder(weights, subfolder)
    tensors = binder.flat.tensors(False)
    if not tensors:
        raise BadArgumentError("There are no tensors to publish.")
    if head:
        offer = _next_offer(binder, weights, _place(binder, weights, tensors, head, subfolder), head)
    else:
        offer = _first_offer(binder, weights)
    if isinstance(weights, Mapping):
        if skipped := [name for name in weights if name not in tensors]:
            warn(f"Left out extra state that is no tensor: {listed(map(quote, skipped))}.")
        if wrapped := next((name for name in offer.slots if is_wrapped(name)), None):
            warn(
                f"Names such as {quote(wrapped)} keep their wrapper's prefix, so a library will not find them in a "
                "mirror. Give the module in place of its state_dict()."
            )
    return offer
