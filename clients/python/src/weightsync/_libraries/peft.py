"""One adapter of a PEFT model, or of a Transformers model that has loaded one."""

import copy
import dataclasses
import importlib
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._errors import BadArgumentError, BadTensorError, listed, quote
from .._tensors.modules import check_in_place, class_of, state_of
from .._tensors.names import without_marks
from .._tensors.partitioned import flat_shards
from .._tensors.quantized import flattened, staged
from .._tensors.slot import is_dtensor, shard_of
from .._tensors.torch import check_whole
from .._tensors.weights import address_of
from .fingerprint import MOST_TENSORS, Held, sample, stored, unlike
from .part import Match, Part, Shapes, Tensors
from .settings import BASE_FILE, Check, Difference, differences
from .transformers import config_differences

_LABELS = re.compile(
    r"task_type|inference_mode|fan_in_fan_out|runtime_.*|megatron_.*|progressbar|tokenizer_kwargs"
    # The tensors' names and shapes say these.
    r"|(target|exclude)_modules|target_parameters|modules_to_save|layers_(to_transform|pattern)|bias"
    # These matter only to training.
    r"|prompt_tuning_init.*|(eva|corda|loftq|lora_ga)_config|encoder_.*|prefix_projection|d_initial|init_.*_(bound|std)"
    r"|tinit|tfinal|deltaT|beta[12]|orth_reg_weight|total_step|target_r"
)
_WRAPPED = re.compile(r"(?<![^.])(base_layer|token_adapter)\.")
_names: "WeakKeyDictionary[Any, dict[object, tuple[object, dict[str, str]]]]" = WeakKeyDictionary()


def active_adapters(model: Any) -> list[str]:
    active = model.active_adapters
    return list(active() if callable(active) else active)


def _marks(held: dict[str, Held]) -> list[tuple[int, int]]:
    """They change when torch writes to the base or replaces it."""
    tensors = (module._parameters[key] for module, key in held.values() if key in module._parameters)
    return [(id(each), 0 if each.is_inference() else each._version) for each in tensors if not each.is_meta]


class AdapterPart(Part):
    weights_name = "adapter_model.safetensors"
    adapter: str

    def __init__(self, model: Any, folder: str, adapter: str) -> None:
        super().__init__(partial(self._read, hasattr(model, "get_input_embeddings")), folder)
        self._model, self.adapter = model, adapter
        self._is_peft_model = isinstance(model, importlib.import_module("peft").PeftModel)
        self._base = model.get_base_model() if self._is_peft_model else model

    @property
    def _config(self) -> Any:
        if self.adapter not in (configs := self._model.peft_config):
            raise BadArgumentError(f"There is no adapter {quote(self.adapter)}, only {listed(map(quote, configs))}.")
        return configs[self.adapter]

    def own(self, writing: bool) -> Tensors:
        return self.checked(self._read(False, writing), writing)

    def checked(self, used: Tensors, writing: bool) -> Tensors:
        for name, tensor in used.items():
            check_whole(name, tensor)
        if writing:
            check_in_place(self._model.modules(), used)
        return used

    def saved(self, tensors: Tensors) -> Shapes:
        return super().saved(self._state(embeddings="auto"))

    def match(self, shapes: Shapes, tensors: Tensors) -> Match:
        return Match(super().match(shapes, tensors).routes, optional=set(tensors) - set(self._read(False, False)))

    def trained_elsewhere(self, sent: Tensors) -> list[str]:
        if self._config.is_prompt_learning:
            return []
        covered = {address_of(tensor) for tensor in sent.values()}
        named = ((f"{path}.{key}", each, key) for path, each in self._model.named_modules() for key in each._parameters)
        trained = [one for one in named if getattr(one[1]._parameters[one[2]], "requires_grad", False)]
        return [name for name, *held in trained if self._is_base(name) and address_of(stored(*held)) not in covered]

    def _is_base(self, name: str) -> bool:
        """No adapter's, nor replaced by one."""
        return {"original_module", *self._model.peft_config}.isdisjoint(name.split("."))

    def save_config(self, folder: Path) -> None:
        config, base, held = copy.deepcopy(self._config), self._base, self._base_tensors(None)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        origin = {"base_model_class": class_of(base).__name__, "parent_library": class_of(base).__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)
        # A stride could fall on one kind of tensor in every layer.
        chosen = sorted(held, key=lambda name: zlib.crc32(name.encode()))[:MOST_TENSORS]
        facts: dict[str, Any] = {"tensors": {name: values for name in chosen if (values := sample(*held[name]))}}
        if hasattr(getattr(base, "config", None), "sub_configs"):
            facts["config"] = {k: v for k, v in json.loads(base.config.to_json_string(False)).items() if k[0] != "_"}
        (folder / BASE_FILE).write_text(json.dumps(facts))

    def settings(self) -> tuple[object, object]:
        """PEFT merges into a base behind torch's back, so one of the layers that it adapts is looked at."""
        held = self._base_tensors(None)
        adapted = (each for each in self._base.modules() if "base_layer" in each._modules and not self._is_merged(each))
        layers = [each.get_base_layer() for each in islice(adapted, 1)]
        plain = [each for each in layers if type(each._parameters.get("weight")) is torch.nn.Parameter]
        seen = [sample(each, "weight") for each in plain if not each.weight.is_meta]
        return self._model, (repr(self._config), _marks(held), seen)

    def checks(self, used: Tensors) -> list[Check]:
        held = self._base_tensors(used)
        return [
            Check("adapter_config.json", id(self._config), self._differences),
            Check(BASE_FILE, _marks(held), partial(self._base_differences, held)),
        ]

    def _differences(self, saved: dict[str, Any]) -> Iterator[Difference]:
        theirs, ours = {}, self._config.to_dict()
        for field in dataclasses.fields(self._config):
            if (key := field.name) in ours and not _LABELS.fullmatch(key):
                value = saved.get(key, None if field.default is dataclasses.MISSING else field.default)
                theirs[key] = set(value or ()) if isinstance(ours[key], set) else value
        for side in (theirs, ours):
            for key in filter(re.compile("init_.*weights").fullmatch, side):
                # Other ways to initialise, such as PiSSA, change the base or the forward pass.
                side[key] = None if side[key] in (True, "gaussian", "eva", "orthogonal") else side[key]
        return differences(theirs, {key: ours[key] for key in theirs})

    def _base_differences(self, held: dict[str, Held], saved: dict[str, Any]) -> Iterator[Difference]:
        yield from unlike(saved["tensors"], held)
        if "config" in saved and hasattr(config := getattr(self._base, "config", None), "sub_configs"):
            found = config_differences(self._base, config, saved["config"])
            yield from ((f"base.{key}", theirs, ours) for key, theirs, ours in found)

    def _is_merged(self, layer: Any) -> bool:
        return self.adapter in vars(layer).get("merged_adapters", ())

    def _base_tensors(self, used: Tensors | None) -> dict[str, Held]:
        """Under their names without adapters. Not those in `used`, or without that, those that are being trained."""
        travelling, modules = set(map(id, (used or {}).values())), list(self._base.named_modules())
        merged = {id(each.get_base_layer()) for _, each in modules if self._is_merged(each)}
        return {
            _WRAPPED.sub("", without_marks(name)): (module, key)
            for path, module in modules
            for key, tensor in dict(module._parameters.items(), **flat_shards(module)).items()
            if tensor is not None and self._is_base(name := f"{path}.{key}") and id(module) not in merged
            if key != "_flat_param"
            if id(tensor) not in travelling and (used or not tensor.requires_grad)
        }

    def _read(self, embeddings: bool, writing: bool) -> Tensors:
        if writing and any(map(self._is_merged, self._model.modules())):
            raise BadTensorError("The adapter is merged, so a write would change nothing. Call unmerge_adapter().")
        state = self._state(embeddings)
        if any(shard_of(each).is_meta for each in state.values()):
            held = self._offloaded(writing)
            state = {name: held.get(id(each), each) for name, each in state.items()}
        return {key: part for name, each in state.items() for key, part in flattened(name, each).items()}

    def _offloaded(self, writing: bool) -> dict[int, Any]:
        """The adapter's own parameters, by their ids. Each read from disk gives a copy, which cannot be written."""
        own = [each for path, each in self._model.named_modules() if self.adapter in path.split(".")]
        held = {id(one): (each, key) for each in own for key, one in each.named_parameters(recurse=False)}
        return {at: staged(stored(*one)) for at, one in held.items() if not writing or stored(*one) is stored(*one)}

    def _state(self, embeddings: bool | str) -> dict[str, Any]:
        """Asking PEFT takes longer than the rest of a step, so where it only chooses and renames, that is kept."""
        modules, config = list(self._model.named_modules(remove_duplicate=False)), self._config
        whole = state_of(modules, lambda layer: dict(layer.named_parameters(recurse=False)))
        known, key = _names.setdefault(self._model, {}), (id(config), list(whole))
        if (kept := known.get((self.adapter, embeddings))) and kept[0] == key:
            return {saved: whole[name] for saved, name in kept[1].items()}
        state, names = self._saved_state(whole, embeddings), {id(each): name for name, each in whole.items()}
        if embeddings != "auto" and all(id(each) in names for each in state.values()):
            known[self.adapter, embeddings] = (key, {saved: names[id(each)] for saved, each in state.items()})
        return state

    def _saved_state(self, whole: dict[str, Any], embeddings: bool | str) -> dict[str, Any]:
        config = self._config
        # PEFT would gather DTensors, with collectives on the trainer's own group. It is only asked for names.
        sharded = {name: each for name, each in whole.items() if is_dtensor(each)}
        stand_ins = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in sharded.items()}
        originals = {id(stand_ins[name]): each for name, each in sharded.items()}
        if sharded and config.is_prompt_learning:
            raise self._computed()
        state = importlib.import_module("peft").get_peft_model_state_dict(
            self._model, state_dict=whole | stand_ins, adapter_name=self.adapter, save_embedding_layers=embeddings
        )
        if sharded and any(each.is_meta and id(each) not in originals for each in state.values()):
            raise self._computed()
        encoder = self._model.prompt_encoder[self.adapter] if config.is_prompt_learning else None
        own = encoder.embedding.weight if encoder and list(encoder._modules) == ["embedding"] else None
        if own is not None and own.shape == state["prompt_embeddings"].shape:
            # Of a prompt that can be trained, PEFT gives a copy.
            state["prompt_embeddings"] = own
        prefix = "" if self._is_peft_model else "base_model.model."
        return {prefix + without_marks(name): originals.get(id(each), each) for name, each in state.items()}

    def _computed(self) -> BadTensorError:
        return BadTensorError(
            f"PEFT computes what it saves of adapter {quote(self.adapter)}, which cannot be done shard by shard. "
            "Publish the model's state_dict()."
        )
