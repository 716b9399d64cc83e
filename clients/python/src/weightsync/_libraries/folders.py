"""How the objects of Transformers, PEFT, Diffusers and Sentence Transformers are laid out in a folder."""

import copy
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._tensors.modules import class_of, module_tensors, unwrap
from .._tensors.names import pair_names
from .._tensors.weights import is_pipeline
from .part import Match, Part, Route, Shapes, Tensors
from .peft import AdapterPart, active_adapters
from .settings import Check, Difference, differences
from .transformers import TransformersPart


@dataclass(frozen=True)
class Folder:
    parts: list[Part]
    save_rest: Callable[[Path], None] | None = None
    """For an object of several parts: writes the files that are no part's own."""
    checks: Sequence[Check] = ()
    """Of those files."""


_SCHEDULE = ("prediction_type", "num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")
"""What a model was trained for. The rest of a scheduler is the server's choice."""


def _check_of(file: str, built: Any, settings: Callable[[], Any], only: Sequence[str] | None = None) -> Check:
    """Of an object whose settings are the arguments of its class."""

    def compare(saved: dict[str, Any]) -> Iterator[Difference]:
        known = inspect.signature(class_of(built)).parameters
        defaults = {key: each.default for key, each in known.items() if not only and each.default is not each.empty}
        theirs, ours = defaults | saved, settings()
        keys = [key for key in only or known if key in theirs and key in ours]
        return differences({key: theirs[key] for key in keys}, {key: ours[key] for key in keys})

    return Check(file, id(built), compare)


def _is_a(value: object, *classes: str) -> bool:
    """By name, so that asking imports nothing."""
    return any(f"{each.__module__.partition('.')[0]}.{each.__name__}" in classes for each in type(value).__mro__)


def _is_pretrained(module: object) -> bool:
    return _is_a(module, "transformers.PreTrainedModel", "peft.PeftModel")


class _DiffusersPart(Part):
    weights_name = "diffusion_pytorch_model.safetensors"

    def __init__(self, model: Any, folder: str) -> None:
        super().__init__(partial(module_tensors, model), folder)
        self._model = model

    def match(self, shapes: Shapes, tensors: Tensors) -> Match:
        renamed = {name: name for name in shapes}
        if rename := getattr(self._model, "_fix_state_dict_keys_on_load", None):
            rename(renamed)
        return Match({renamed[theirs]: Route((ours,)) for theirs, ours in pair_names(renamed, tensors).items()})

    def checks(self, used: Tensors) -> list[Check]:
        return [_check_of(self._model.config_name, self._model, lambda: self._model.config)]

    def save_config(self, folder: Path) -> None:
        self._model.save_config(folder)
        if (kind := class_of(self._model)) is not type(self._model):
            path = folder / self._model.config_name
            path.write_text(json.dumps(json.loads(path.read_text()) | {"_class_name": kind.__name__}, indent=2))


def _part_of(module: Any, folder: str, adapter: str | None) -> Part | None:
    if adapter is not None and hasattr(module, "peft_config"):
        return AdapterPart(module, folder, adapter)
    if _is_a(module, "peft.PeftModel") or (_is_pretrained(module) and module._hf_peft_config_loaded):
        return AdapterPart(module, folder, active[0]) if len(active := active_adapters(module)) == 1 else None
    kinds = {type(each): each for each in module.modules()} if "peft" in sys.modules else {}
    if any(_is_a(each, "peft.BaseTunerLayer") for each in kinds.values()):
        return None
    if _is_pretrained(module):
        return TransformersPart(module, folder)
    return _DiffusersPart(module, folder) if _is_a(module, "diffusers.ModelMixin") else None


def _with_children(module: Any, children: dict[str, Any]) -> Any:
    twin = copy.copy(module)
    twin.__dict__["_modules"] = module._modules | children
    return twin


def _sentence_folder(model: Any, adapter: str | None) -> Folder | None:
    parts: list[Part] = []
    checks: list[Check] = []
    weightless: dict[str, Any] = {}
    for index, (name, wrapped) in enumerate(model._modules.items()):
        module = weightless[name] = unwrap(wrapped)
        folder = "" if index == 0 and getattr(module, "save_in_root", False) else f"{index}_{type(module).__name__}/"
        inner = {key: unwrap(each) for key, each in module._modules.items() if each is not None}
        if not any(map(_is_pretrained, module.modules())):
            parts += [Part(partial(module_tensors, module), folder)] if module.state_dict() else []
            if settings := getattr(module, "get_config_dict", None):
                checks.append(_check_of(f"{folder}config.json", module, settings, list(settings())))
        elif len(inner) == 1 and (part := _part_of(next(iter(inner.values())), folder, adapter)):
            parts.append(part)
            silent = {key: _with_children(each, {}) for key, each in inner.items()}
            for each in silent.values():
                each.__dict__["save_pretrained"] = lambda *_, **__: None
            weightless[name] = _with_children(module, silent)
        else:
            return None
    bare = _with_children(model, weightless)
    return Folder(parts, lambda folder: bare.save(str(folder), create_model_card=False), checks)


def _pipeline_folder(pipeline: Any) -> Folder | None:
    components = {name: each for name, each in pipeline.components.items() if each is not None}
    modules = {name: unwrap(each) for name, each in components.items() if isinstance(each, torch.nn.Module)}
    parts = [_part_of(module, f"{name}/", None) for name, module in modules.items()]

    def save_rest(folder: Path) -> None:
        pipeline.save_config(folder)
        for name in components.keys() - modules.keys():
            components[name].save_pretrained(folder / name)

    check = _check_of("scheduler/scheduler_config.json", pipeline, lambda: pipeline.scheduler.config, _SCHEDULE)
    checks = [check] if "scheduler" in components else []
    return None if None in parts else Folder([part for part in parts if part], save_rest, checks)


def folder_of(weights: Any, adapter: str | None) -> Folder | None:
    """None for an object that none of these libraries would save."""
    if is_pipeline(weights):
        return _pipeline_folder(weights)
    module = unwrap(weights)
    if _is_a(module, "sentence_transformers.BaseModel", "sentence_transformers.SentenceTransformer"):
        return _sentence_folder(module, adapter)
    part = _part_of(module, "", adapter)
    return Folder([part]) if part else None
