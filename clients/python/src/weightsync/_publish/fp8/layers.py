"""Which weights are quantised. A loader must expect codes in exactly those, or it takes codes for values."""

import importlib
import re
from collections.abc import Collection
from functools import lru_cache

import torch

from ..._errors import BadArgumentError, describe
from ..._libraries.part import Shapes
from ..._libraries.settings import parsed
from ..._libraries.transformers import TransformersPart
from ..._tensors.modules import class_of
from ..._tensors.names import MAIN, file_of, layer_of, matches, without_marks
from ..offer import Offer

_NEVER = re.compile(
    r"(^|\.)(\w*(embed|norm)\w*|\w*head|wte|wpe|shared|score|classifier|cls|router|(shared_expert_)?gate)\.|^output\."
)
_WEIGHT = re.compile(r"\.weight$|\.experts\.\w+_proj$")
_PARALLEL = re.compile(r"(?<![^.])module\.")
_FUSED = re.compile(r"\b(([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|in_proj_(qkv|z))|(gate|up)_proj)\.weight$")
"""vLLM joins these with their like, and wants all of them in one precision."""


def is_linear_by_name(name: str) -> bool:
    return bool(_WEIGHT.search(name)) and file_of(name) == MAIN and not _NEVER.search(name)


@lru_cache(4)
def described(config: bytes) -> tuple[Offer, Shapes]:
    """The model of a config, without memory and under both kinds of name, and what Transformers would save of it."""
    try:
        saved = {key: value for key, value in parsed(config).items() if key != "quantization_config"}
        kind = getattr(importlib.import_module("transformers"), saved["architectures"][0])
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(saved))
        part = TransformersPart(model)
        tensors = part.tensors(False)
        shapes = part.saved(tensors)
        routes = part.match(shapes, tensors).routes
    except Exception as error:
        raise BadArgumentError(
            f"Transformers cannot build the model of this config.json, to find its linear layers: {describe(error)}. "
            "Publish the module itself once. Later versions are quantised as that one was."
        ) from error
    names = {name: name for name in tensors} | {name: route.names[0] for name, route in routes.items()}
    sources = {name: (ours, tensors[ours]) for name, ours in names.items()}
    return Offer({}, sources=sources, modules=[*model.modules()]), shapes


def _unwrapped(path: str) -> str:
    return _PARALLEL.sub("", without_marks(path))


def linear_weights(model: Offer) -> set[str]:
    """Those that Transformers would replace: of plain linear layers, and of the module that holds a layer's experts."""
    heads = {each.get_output_embeddings() for each in model.modules if hasattr(each, "get_output_embeddings")}
    tied = {
        id(each.weight) for each in model.modules if isinstance(each, torch.nn.Embedding) and hasattr(each, "weight")
    }

    def is_linear(each: torch.nn.Module) -> bool:
        return class_of(each) is torch.nn.Linear and each not in heads and id(getattr(each, "weight", None)) not in tied

    # By name, since under FSDP1 and ZeRO-3 the tensors are stand-ins.
    paths = [(_unwrapped(f"{path}."), each) for path, each in model.modules[0].named_modules(remove_duplicate=False)]
    wanted = {path for path, each in paths if is_linear(each) or path.endswith(".experts.")}
    wide = model.kept_wide("F16")
    names = (
        name
        for name, (ours, _) in model.sources.items()
        if _unwrapped(layer_of(ours)) in wanted and is_linear_by_name(name)
    )
    return {name for name in names if not any(matches(name, pattern) for pattern in wide)}


def _layers(model: Offer, name: str) -> set[str]:
    """As it is saved, and as it is in memory."""
    return {each.rpartition(".")[0] for each in (name, model.sources.get(name, (name,))[0])}


def spared_layers(model: Offer, shapes: Shapes, chosen: Collection[str]) -> list[str]:
    """For `modules_to_not_convert`. A tied head belongs there even if it was not given."""
    never = {name: tuple(tensor.shape) for name, (_, tensor) in model.sources.items() if _NEVER.search(name)}
    names = (name for name, shape in {**never, **shapes}.items() if len(shape) > 1 and _WEIGHT.search(name))
    return sorted({layer for name in names if name not in chosen for layer in _layers(model, name)})


def settled(model: Offer, shapes: Shapes, linear: set[str], chosen: set[str]) -> set[str]:
    """Less those that a loader would spare along with the ones that are: by fusing them, or by matching their names."""

    def group(name: str) -> str:
        return _FUSED.sub(lambda found: "qkv" if found[2] else "gate_up", name)

    while True:
        groups, skipped = {group(name) for name in linear - chosen}, spared_layers(model, shapes, chosen)
        starts, ends = tuple(f"{each}." for each in skipped), tuple(skipped)
        lost = {
            name
            for name in chosen
            if group(name) in groups
            or any(each.startswith(starts) or each.endswith(ends) for each in _layers(model, name))
        }
        if not lost:
            return chosen
        chosen = chosen - lost
