"""Pairs the caller's tensors with a model's, whatever names either has."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from .._errors import BadArgumentError, LayoutMismatchError, listed, quote
from .._tensors.names import MAIN, file_of, folder_of, is_variant, qualify
from .._tensors.slot import Slot
from .._tensors.weights import Weights, is_mapping, slot_of, tensors_of
from .part import Match, Part, Shapes, Tensors
from .settings import Check

if TYPE_CHECKING:
    from .folders import Folder


@dataclass(frozen=True)
class Placed:
    """A part, and the model's file that it stands for. With no file, its names are the model's own."""

    part: Part
    file: str | None
    shapes: Shapes
    match: Match


@dataclass
class Binding:
    placed: list[Placed]
    slots: dict[str, Slot] = field(default_factory=dict)
    """By the model's names."""
    unbound: dict[str, Slot] = field(default_factory=dict)
    """The caller's tensors that are none of the model's, nor tied to one."""
    lacking: list[str] = field(default_factory=list)
    """The model's tensors, of the files in use, that the caller should have and does not. Ties are not yet counted."""
    spare: list[str] = field(default_factory=list)
    """Those of heads that the caller does without."""
    tensors: list[Tensors] = field(default_factory=list)
    """For each that is placed, those of its own that are in use."""
    sources: dict[str, tuple[str, Any]] = field(default_factory=dict)
    """For each slot, the caller's name for it, and the tensor."""

    @property
    def faults(self) -> int:
        return len(self.unbound) + len(self.lacking)


def bind(placed: list[Placed], *, writing: bool) -> Binding:
    binding = Binding(placed)
    for each in placed:
        tensors, match, file = each.part.tensors(writing), each.match, each.file or MAIN
        routes = {name: route for name, route in match.routes.items() if all(ours in tensors for ours in route.names)}
        binding.slots |= {qualify(file, name): route.slot(tensors) for name, route in routes.items()}
        used = {name: tensors[name] for route in routes.values() for name in route.names}
        binding.sources |= {qualify(file, name): (it.names[0], used[it.names[0]]) for name, it in routes.items()}
        binding.tensors.append(each.part.checked(used, writing))
        if rest := [name for name in tensors if name not in used and name not in match.optional]:
            filled = {slot_of(name, tensor).memory for name, tensor in used.items()}
            slots = {qualify(file, name): slot_of(name, tensors[name]) for name in rest}
            binding.unbound |= {name: slot for name, slot in slots.items() if slot.memory not in filled}
        files = {file_of(name) for name in routes} or {MAIN}
        known = routes.keys() | match.ignored
        unused = [name for name in each.shapes if name not in known and file_of(name) in files]
        binding.lacking += [qualify(file, name) for name in unused if name not in match.spare]
        binding.spare += [qualify(file, name) for name in unused if name in match.spare]
    return binding


def _by_file(shapes: Shapes) -> dict[str, dict[str, tuple[int, ...]]]:
    files: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        file = file_of(name)
        if name != qualify(file, "") or file == MAIN:
            files.setdefault(file, {})[name.removeprefix(qualify(file, ""))] = shape
    return files


def place(part: Part, file: str | None, shapes: Shapes) -> Placed:
    return Placed(part, file, shapes, part.match(shapes, part.tensors(False)))


class Binder:
    """For one object or dict of the caller's. It stays with the adapter that was chosen or active when it was made."""

    def __init__(self, weights: Weights, subfolder: str | None, adapter: str | None) -> None:
        self.flat = Part(partial(tensors_of, weights))
        """All of it, under the names that it has in memory."""
        self._subfolder = None if subfolder is None else folder_of(f"{subfolder.strip('/')}/".lstrip("/"))
        self.folder: Folder | None = None
        if not is_mapping(weights):
            from .folders import folder_of as library_folder

            self.folder = library_folder(weights, adapter)
        self.parts = self.folder.parts if self.folder else [self.flat]
        self.adapters = [part.adapter for part in self.parts]
        if adapter is not None and adapter not in self.adapters:
            raise BadArgumentError(f"`adapter` is {quote(adapter)}, but these weights are no model with PEFT adapters.")

    def checks(self, binding: Binding) -> list[Check]:
        """Of the model's files that say what the bound tensors mean."""
        root = self._subfolder or ""
        checks = [each._replace(file=root + each.file) for each in self.folder.checks] if self.folder else []
        for each, used in zip(binding.placed, binding.tensors, strict=True):
            part = self.parts[0] if each.part is self.flat and len(self.parts) == 1 else each.part
            checks += [check._replace(file=folder_of(each.file or MAIN) + check.file) for check in part.checks(used)]
        return checks

    def place_anew(self) -> list[Placed]:
        """As its library would save it."""
        placed = []
        for part in self.parts:
            folder = (self._subfolder or "") + part.folder
            placed.append(place(part, folder and folder + part.weights_name, part.saved(part.tensors(False))))
        return placed

    def place(self, shapes: Shapes, companions: Collection[str]) -> list[Placed]:
        """The way that fits a model best. A dict publishes under the names in memory."""
        # An adapter's base is not looked at if the model has the adapter's names.
        own = (name for part in self.parts if part.adapter for name in part.own(False))
        is_adapter = not {name.rpartition("::")[2] for name in shapes}.isdisjoint(own)
        flat = [] if is_adapter else [place(self.flat, None, shapes)]
        misfit = _misfit(flat, shapes) if flat and self._subfolder is None else (True, 0)
        if misfit == (False, 0) and not self._could_be_saved(shapes, companions):
            return flat
        files = _by_file(shapes)
        if self.folder and self.folder.save_rest:
            chosen = [(part, self._file_for(part, files)) for part in self.folder.parts]
            saved = [place(part, file, files.get(file, {})) for part, file in chosen]
        else:
            saved = self._place_alone(self.parts[0], files)
        return saved if is_adapter or (saved and _misfit(saved, shapes) <= misfit) else flat

    def variants(self, placed: list[Placed], shapes: Shapes) -> Iterator[Placed]:
        """The files that hold the same tensors in another dtype, and that a new version must not leave behind."""
        for file, its in _by_file(shapes).items():
            for each in placed if is_variant(file) else ():
                mine = each.file or MAIN
                if file != mine and folder_of(file) == folder_of(mine) and its.keys() >= each.match.routes.keys():
                    yield Placed(each.part, file, its, each.match)

    def _could_be_saved(self, shapes: Shapes, companions: Collection[str]) -> bool:
        """A library may permute a tensor and keep its name. Then only a config tells a saved model from a dict."""
        if not self.folder or self.folder.save_rest or "config.json" not in companions:
            return False
        part = self.folder.parts[0]
        try:
            saved = part.saved(part.tensors(False))
        except Exception:
            return False
        return all(saved.get(name) == shape for name, shape in _by_file(shapes).get(MAIN, {}).items())

    def _file_for(self, part: Part, files: Collection[str]) -> str:
        folder = (self._subfolder or "") + part.folder
        usual = folder and folder + part.weights_name
        # Sentence Transformers once kept its first module in a numbered folder too.
        number = f"{part.folder.partition('_')[0] or 0}_"
        near = [file for file in files if folder_of(file) == folder]
        near = near or [file for file in files if file.startswith(number)]
        return usual if usual in files or not near else min(near, key=is_variant)

    def _place_alone(self, part: Part, files: dict[str, dict[str, tuple[int, ...]]]) -> list[Placed]:
        names = [file for file in files if self._subfolder in (None, folder_of(file))]
        if not names and self._subfolder is not None:
            raise BadArgumentError(
                f"The model has no weights in {quote(self._subfolder)}, only in {listed(map(quote, files))}."
            )
        ranked: list[tuple[tuple[bool, int], Placed]] = []
        for file in sorted(names, key=lambda file: (file != MAIN, is_variant(file))):
            try:
                placed = place(part, file, files[file])
            except LayoutMismatchError:
                if len(names) == 1 or file == MAIN:
                    raise
                continue
            shapes = {qualify(file, name): shape for name, shape in files[file].items()}
            ranked.append((_misfit([placed], shapes), placed))
            if file == MAIN and ranked[-1][0] == (False, 0):
                return [placed]
        fitting = [placed.file or MAIN for misfit, placed in ranked if misfit == (False, 0)]
        if len({folder_of(file) for file in fitting}) > 1:
            raise BadArgumentError(f"The weights fit {listed(map(quote, fitting))} alike. Choose one with subfolder=.")
        return [min(ranked, key=lambda each: each[0])[1]] if ranked else []


def _misfit(placed: list[Placed], shapes: Shapes) -> tuple[bool, int]:
    """Whether nothing pairs, and how much is at fault."""
    binding = bind(placed, writing=False)
    return not binding.slots, binding.faults + sum(slot.shape != shapes[name] for name, slot in binding.slots.items())
