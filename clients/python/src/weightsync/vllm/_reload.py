"""vLLM's own steps around new weights. Before 0.34 they had other names."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import reload, weight_utils
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from .._errors import LayoutMismatchError, listed, quote

_IS_OLD = not hasattr(reload, "start_reload")


def reload_whole(model: Any, config: Any, device: Any, tensors: Iterable[tuple[str, Any]]) -> None:
    """It needs every tensor. vLLM fuses layers, and would silently corrupt one that came in part."""

    def finish() -> None:
        reload.finalize_layerwise_reload(model, config) if _IS_OLD else reload.finish_reload(model, config, device)

    needed = {name.replace(".base_layer.", ".") for name, _ in model.named_parameters()}
    (reload.initialize_layerwise_reload if _IS_OLD else reload.start_reload)(model)
    try:
        loaded = model.load_weights(tensors)
    except BaseException:
        # A layer would keep the tensors that it got, and count as full too soon in the next reload.
        for info in map(get_layerwise_info, model.modules()):
            info.loaded_weights.clear()
            info.load_numel = 0
        with suppress(Exception):
            finish()
        raise
    finish()
    _pack_tied_head(model)
    # A quantised model makes some of its parameters itself.
    is_known = loaded is not None and config.quantization is None
    if is_known and (missing := needed - {name.replace(".base_layer.", ".") for name in loaded}):
        remedy = "Start vLLM on a checkpoint of the same architecture."
        raise LayoutMismatchError(f"The version has nothing for {listed(map(quote, sorted(missing)))}. {remedy}")


def _pack_tied_head(model: Any) -> None:
    """On a CPU the head computes with a packed copy, which a reload leaves stale if the head is tied."""
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead) and isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
            layer.quant_method.process_weights_after_loading(layer)


def finish_patch(model: Any, config: Any) -> None:
    """Has the layers derive again what they derive from their weights."""
    if not _IS_OLD:
        weight_utils.finalize_model_weights(model)
        return
    for layer in filter(is_deferred_attention_layer, model.modules()):
        layer.process_weights_after_loading(config.dtype)
