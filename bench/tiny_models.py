"""Builds a tiny model of any architecture of Transformers, where shrinking the usual settings is enough."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

MAX_ELEMENTS = 4_000_000
SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok moe_topk moe_k num_key_value_heads num_attention_heads num_heads n_head "
    "n_heads encoder_attention_heads decoder_attention_heads attention_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
    16: "head_dim d_kv kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim",
    32: "hidden_size d_model n_embd embed_dim embedding_size dim emb_dim projection_dim out_hidden_size "
    "attention_hidden_size",
    48: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff d_inner n_inner hidden_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp",
    128: "vocab_size max_position_embeddings n_positions vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
STAGES = {"depths": 1, "hidden_sizes": 32, "embed_dim": 32, "embed_dims": 32, "num_heads": 2, "num_attention_heads": 2}
"""For lists with an entry for each stage."""
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")


def architectures() -> dict[str, str]:
    """For each model type, its class for generating if it has one, and else its base class."""
    classes: dict[str, str] = {}
    for task in ("", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_"):
        for kind, names in getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").items():
            classes[kind] = names if isinstance(names, str) else names[0]
    return dict(sorted(classes.items()))


def _shrunk(settings: dict[str, Any], keep_depth: bool, harder: bool) -> dict[str, Any]:
    depth = next((settings[name] for name in DEPTHS if isinstance(settings.get(name), int)), None)

    def shrink(name: str, value: Any) -> Any:
        if isinstance(value, dict) and not name.endswith("label"):
            return _shrunk(value, keep_depth, harder)
        if harder and name in STAGES and isinstance(value, list | tuple):
            return [min(each, STAGES[name]) for each in value]
        if (
            harder
            and type(value) is int
            and name not in SMALL
            and re.search("(vocab|hidden|ff|mlp|codebook).*(size|dim)", name)
        ):
            return min(value, 128 if "vocab" in name else 32)
        if isinstance(value, list) and len(value) == depth and "layer" in name and not keep_depth:
            return [value[0], value[-1]]
        if type(value) is not int or (keep_depth and name in DEPTHS):
            return value
        return min(value, 1) if name.endswith("pad_token_id") else min(value, SMALL.get(name, value))

    return {name: shrink(name, value) for name, value in settings.items() if isinstance(name, str)}


def _configs(model_class: Any) -> Iterator[Any]:
    default = model_class.config_class()
    for harder, keep_depth in itertools.product((False, True), repeat=2):
        with contextlib.suppress(Exception):
            config = model_class.config_class.from_dict(_shrunk(default.to_dict(), keep_depth, harder))
            with torch.device("meta"):
                elements = sum(each.numel() for each in model_class(config).state_dict().values())
            if 0 < elements <= MAX_ELEMENTS * (3 if harder else 1):
                yield config


@torch.no_grad()
def randomise(model: Any) -> None:
    """So that no two values are alike, and none is where a fresh model would have it."""
    unsaved = model._keys_to_ignore_on_save or ()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in unsaved:
            tensor.uniform_(0.1, 1)


def tiny_model(class_name: str) -> Any:
    """Raises if it cannot be built small."""
    model_class = getattr(transformers, class_name)
    model = model_class(next(_configs(model_class))).float().eval()
    randomise(model)
    return model


def requests(model: Any) -> Iterator[dict[str, Any]]:
    """The usual inputs of models of text, images and sound, of which one may fit."""
    ids, size = torch.tensor([[3, 5, 9, 4, 7, 6, 11, 8]]), getattr(model.config, "image_size", 64)
    sides = (size, size) if isinstance(size, int) else tuple(size or (64, 64))
    inputs = {"input_ids": ids, "input_values": torch.linspace(-1, 1, 4000)[None]}
    if len(sides) == 2 and max(sides) <= 512:
        inputs["pixel_values"] = torch.rand(1, 3, *sides)
    for name, value in inputs.items():
        yield {name: value}
        yield {name: value, "decoder_input_ids": ids}
