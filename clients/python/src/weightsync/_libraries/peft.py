"""The active adapter of a PEFT model, or of a Transformers model that has loaded one."""

import copy
import importlib
import json
import re
from pathlib import Path
from typing import Any

import torch

from .._errors import BadTensorError, LayoutMismatchError, quote
from .._tensors.modules import check_in_place, class_of
from .._tensors.names import without_marks
from .._tensors.slot import is_dtensor
from .._tensors.weights import address_of
from .part import Match, Part, Shapes, Tensors


def active_adapters(model: Any) -> list[str]:
    active = model.active_adapters
    return list(active() if callable(active) else active)


class AdapterPart(Part):
    weights_name = "adapter_model.safetensors"
    config_name = "adapter_config.json"

    def __init__(self, model: Any, folder: str = "") -> None:
        super().__init__(self._read, folder)
        self._model = model
        self._adapter = active_adapters(model)[0]
        self._is_peft_model = isinstance(model, importlib.import_module("peft").PeftModel)

    def saved(self, tensors: Tensors) -> Shapes:
        return super().saved(self._state(embeddings="auto"))

    def match(self, shapes: Shapes, tensors: Tensors) -> Match:
        return Match(super().match(shapes, tensors).routes, optional=set(tensors) - set(self._state(embeddings=False)))

    def trained_elsewhere(self, sent: Tensors) -> list[str]:
        if self._model.peft_config[self._adapter].is_prompt_learning:
            return []
        covered = {address_of(tensor) for tensor in sent.values()}
        trained = [(name, each) for name, each in self._model.named_parameters() if each.requires_grad]
        return [name for name, each in trained if address_of(each) not in covered and ".original_module." not in name]

    def save_config(self, folder: Path) -> None:
        config = copy.deepcopy(self._model.peft_config[self._adapter])
        config.inference_mode = True
        base = self._model.get_base_model() if self._is_peft_model else self._model
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        origin = {"base_model_class": class_of(base).__name__, "parent_library": class_of(base).__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)

    def check_config(self, content: bytes) -> None:
        ours = self._model.peft_config[self._adapter].to_dict()
        for key, theirs in json.loads(content).items():
            if re.search("alpha|scal|rslora", key) and key in ours and (ours[key] or None) != (theirs or None):
                raise LayoutMismatchError(
                    f"The model's adapter has {key} = {quote(theirs)}, and this one {quote(ours[key])}. "
                    "Load the adapter again from a mirror, or build it with the model's config."
                )

    def _read(self, writing: bool) -> Tensors:
        state = self._state(embeddings=hasattr(self._model, "get_input_embeddings"))
        if writing:
            if any(getattr(module, "merged_adapters", None) for module in self._model.modules()):
                raise BadTensorError("The adapter is merged, so a write would change nothing. Call unmerge_adapter().")
            check_in_place(self._model.modules(), state)
        return state

    def _state(self, embeddings: bool | str) -> dict[str, Any]:
        whole = self._model.state_dict(keep_vars=True)
        # PEFT would gather DTensors, with collectives on the trainer's own group. It is only asked for names.
        sharded = {name: each for name, each in whole.items() if is_dtensor(each)}
        stand_ins = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in sharded.items()}
        originals = {id(stand_ins[name]): each for name, each in sharded.items()}
        if sharded and self._model.peft_config[self._adapter].is_prompt_learning:
            raise self._computed()
        state = importlib.import_module("peft").get_peft_model_state_dict(
            self._model, state_dict=whole | stand_ins, adapter_name=self._adapter, save_embedding_layers=embeddings
        )
        if sharded and any(each.is_meta and id(each) not in originals for each in state.values()):
            raise self._computed()
        prefix = "" if self._is_peft_model else "base_model.model."
        return {prefix + without_marks(name): originals.get(id(each), each) for name, each in state.items()}

    def _computed(self) -> BadTensorError:
        return BadTensorError(
            f"PEFT computes what it saves of adapter {quote(self._adapter)}, which cannot be done shard by shard. "
            "Publish the model's state_dict()."
        )
