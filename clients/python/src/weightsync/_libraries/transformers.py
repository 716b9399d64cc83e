"""A Transformers model, by the library's own mapping between names on disk and in memory."""

import copy
import importlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from .._errors import LayoutMismatchError, quote
from .._tensors.modules import class_of, module_tensors, unwrap
from .._tensors.names import pair_names, without_marks
from .part import Match, Part, Route, Shapes, Tensors
from .rearranged import Tracer
from .settings import Check, Difference, differences, parsed

_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.num_batches_tracked$")
_READ_BY_SOME = {
    "pad_token_id": "def create_position_ids_from_input_ids",
    "tie_word_embeddings": r"config\.tie_word_embeddings:\s+(#.*\s+)*\w+ = \w+ \* ",
}
"""Labels, but for a model whose source has this."""


def _loading() -> Any:
    """None before Transformers 5, which keeps a file's names."""
    try:
        return importlib.import_module("transformers.core_model_loading")
    except ImportError:
        return None


def _matches(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _within(config: Any) -> dict[str, Any]:
    return {key: each for key, each in vars(config).items() if hasattr(each, "sub_configs")}


def _config_differences(theirs: Any, ours: Any, source: str) -> Iterator[Difference]:
    """A key that the config's class does not declare is a label, unless the model's source reads it."""
    for key, each in _within(ours).items():
        found = _config_differences(_within(theirs)[key], each, source) if key in _within(theirs) else ()
        yield from ((f"{key}.{name}", one, other) for name, one, other in found)
    declared = {"model_type", *(key for kind in type(ours).__mro__ for key in inspect.signature(kind).parameters)}
    rope = repr(getattr(ours, "rope_parameters", None) or "")
    for key, one, other in differences(theirs.to_dict(), ours.to_dict()):
        is_limit = key == "max_position_embeddings" and rope and not re.search("dynamic|yarn|longrope", rope)
        is_read = key in declared or re.search(rf"config(\.|, .){re.escape(key)}\b", source)
        if is_read and not is_limit and not (key in _within(ours) and key in _within(theirs)):
            yield key, one, other
    for key, use in _READ_BY_SOME.items():
        if (one := getattr(theirs, key, None)) != (other := getattr(ours, key, None)) and re.search(use, source):
            yield key, one, other


def config_differences(model: Any, ours: Any, saved: dict[str, Any]) -> list[Difference]:
    """`ours` is the model's config. Either side may be a part of the other, as a text model is of one with vision."""
    if not (kind := saved.get("model_type")):
        return []
    ours = next((each for each in (ours, *_within(ours).values()) if each.model_type == kind), ours)
    parts = (each for each in (saved, *saved.values()) if isinstance(each, dict))
    saved = next((each for each in parts if each.get("model_type") == ours.model_type), saved)
    if saved["model_type"] not in (ours.model_type, type(ours).model_type):
        return [("model_type", kind, ours.model_type)]
    source = ""
    for name in {type(each).__module__ for each in model.modules()} | {"transformers.masking_utils"}:
        with suppress(OSError, TypeError, KeyError):
            source += "" if name.startswith("torch.") else inspect.getsource(sys.modules[name])
    theirs = type(ours).from_dict(copy.deepcopy(saved))
    if found := list(_config_differences(theirs, ours, source)):
        # Some models change their config as they are built.
        with suppress(Exception), torch.device("meta"):
            found = list(_config_differences(class_of(model)(theirs).config, ours, source))
    return found


@lru_cache(4)
def fused_routes(config: bytes, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, Route]:
    """From a saved model's tensors to the names in memory, for one who has only those. Empty if names cannot tell."""
    with suppress(Exception):
        saved = parsed(config)
        kind = getattr(importlib.import_module("transformers"), saved["architectures"][0])
        with torch.device("meta"):
            part = TransformersPart(kind(kind.config_class.from_dict(saved)))
        routes, known = part.match(dict(shapes), part.tensors(False)).routes, dict(shapes)
        moved = {name: route for name, route in routes.items() if route.arrange or route.names != (name,)}
        if not any(name in known for route in moved.values() for name in route.names):
            return moved
    return {}


class TransformersPart(Part):
    def __init__(self, model: Any, folder: str = "") -> None:
        super().__init__(partial(module_tensors, model), folder)
        self._model = model
        self._built: tuple[Any, Any] = (None, None)

    def saved(self, tensors: Tensors) -> Shapes:
        unsaved = self._model._keys_to_ignore_on_save or ()
        kept = {name: each for name, each in tensors.items() if name not in unsaved}
        state = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in kept.items()}
        if loading := _loading():
            state = loading.revert_weight_conversion(self._model, state)
        return super().saved(state)

    def match(self, shapes: Shapes, tensors: Tensors) -> Match:
        model = self._model
        renamed, groups = self._rename(shapes, tensors)
        direct = pair_names(renamed.values(), tensors)
        match = Match({name: Route((direct[ours],)) for name, ours in renamed.items() if ours in direct})
        tracer = Tracer()
        targets = super().saved(tensors)
        for first, (converter, sources) in groups.items():
            try:
                convert = partial(self._convert, converter, first, sources)
                match.routes |= tracer.trace({name: shapes[name] for name in sources}, targets, convert)
            except Exception as error:
                raise LayoutMismatchError(
                    f"Transformers cannot make {quote(first)} from {quote(next(iter(sources)))} in place: {error}. "
                    "Build the model from its own config, or load it from a mirror with from_pretrained."
                ) from error

        buffers = {without_marks(name) for name, _ in model.named_buffers(remove_duplicate=False)}
        for name, ours in renamed.items():
            if name in match.routes:
                continue
            forms = {name, ours, f"{model.base_model_prefix}.{ours}", ours.removeprefix(f"{model.base_model_prefix}.")}
            dropped = (*(model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS)
            if forms & buffers or any(_matches(form, dropped) for form in forms):
                match.ignored.add(name)
            elif self._is_of_another_head(ours):
                match.spare.add(name)
        expected = (*(model._keys_to_ignore_on_load_missing or ()), *_OLD_BUFFERS)
        match.optional = {name for name in buffers if _matches(name, expected)}
        match.optional.update(model._keys_to_ignore_on_save or ())
        return match

    def save_config(self, folder: Path) -> None:
        model = self._model
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", model.dtype)
        if model._auto_class:
            custom_code = importlib.import_module("transformers.dynamic_module_utils")
            custom_code.custom_object_save(model, folder, config=config)
        # save_pretrained would also refuse settings that have no bearing on the weights.
        config.to_json_file(folder / "config.json")
        if model.can_generate() and getattr(model, "generation_config", None):
            model.generation_config.to_json_file(folder / "generation_config.json")

    def checks(self, used: Tensors) -> list[Check]:
        if self._built[0] is not self._model.config:
            # A later change to the config, which a trainer may share, does not rebuild the model.
            self._built = (self._model.config, copy.deepcopy(self._model.config))
        return [Check("config.json", id(self._built[0]), partial(config_differences, self._model, self._built[1]))]

    def settings(self) -> tuple[object, object] | None:
        model = self._model
        configs = [model.config, getattr(model, "generation_config", None)]
        text = repr([type(model), model.dtype, *(vars(each) for each in configs if each is not None)])
        return None if model._auto_class else (model, text)

    def _rename(self, shapes: Shapes, tensors: Tensors) -> tuple[dict[str, str], dict[str, tuple[Any, dict[str, str]]]]:
        """The names that load as they are, and each converter with its sources, by its first result."""
        prefix, loading = self._model.base_model_prefix, _loading()
        if not loading:
            forms = {name: (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) for name in shapes}
            return {name: next((form for form in forms[name] if form in tensors), name) for name in shapes}, {}
        mapping = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(self._model)
        for each in mapping:
            if getattr(each, "scope_prefix", None):
                each.scope_prefix = without_marks(f"{each.scope_prefix}.").removesuffix(".")
        renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        renamed: dict[str, str] = {}
        groups: dict[str, tuple[Any, dict[str, str]]] = {}
        for name in sorted(shapes, key=loading.dot_natural_key):
            ours, pattern = loading.rename_source_key(without_marks(name), renamings, converters, prefix, tensors)
            if ours not in tensors and name in tensors:
                ours, pattern = name, None
            if pattern is None or ours not in tensors:
                renamed[name] = ours
            else:
                groups.setdefault(ours, (by_pattern[pattern], {}))[1][name] = pattern
        return renamed, groups

    def _convert(self, converter: Any, first: str, patterns: Mapping[str, str], sources: Tensors) -> Tensors:
        converter = copy.deepcopy(converter)
        for name, tensor in sources.items():
            converter.add_tensor(first, name, patterns[name], tensor)
        results = converter.convert(first, model=self._model, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def _is_of_another_head(self, name: str) -> bool:
        """A whole module that the model lacks, as a pooler or another task's head, and no layer or part of one."""
        model, base = self._model, unwrap(self._model.base_model)
        *path, _ = name.split(".")
        holder, inside = model, False
        if path and path[0] == model.base_model_prefix:
            holder, path = base, path[1:]
        elif path and path[0] not in model._modules and path[0] in base._modules:
            holder = base
        for step in path:
            child = holder._modules.get(step)
            if child is None:
                return not inside and not step.isdigit()
            holder, inside = unwrap(child), inside or holder is base
        return False
