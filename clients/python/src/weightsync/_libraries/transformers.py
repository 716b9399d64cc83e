"""A Transformers model, by the library's own mapping between names on disk and in memory."""

import copy
import importlib
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._errors import LayoutMismatchError, quote
from .._tensors.modules import module_tensors, unwrap
from .._tensors.names import pair_names, without_marks
from .part import Match, Part, Route, Shapes, Tensors
from .rearranged import Tracer

_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.num_batches_tracked$")


def _loading() -> Any:
    """None before Transformers 5, which keeps a file's names."""
    try:
        return importlib.import_module("transformers.core_model_loading")
    except ImportError:
        return None


def _matches(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


class TransformersPart(Part):
    def __init__(self, model: Any, folder: str = "") -> None:
        super().__init__(partial(module_tensors, model), folder)
        self._model = model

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

    def settings(self) -> tuple[object, str] | None:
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
