"""Has vLLM's CPU back end compute with its weights as they came, as its CUDA back end does, and not repack them."""

from typing import Any

import torch
from vllm.model_executor.layers import utils, vocab_parallel_embedding


def keep_plain(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = keep_plain


class Extension:
    """Naming this to `--worker-extension-cls` has each worker import the module."""
