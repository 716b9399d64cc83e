"""TRL's asynchronous trainer expects a GPU: for attention over its trees of samples, and to report its speed."""

from itertools import pairwise
from typing import Any

import torch
from trl.trainer import async_grpo_trainer as trainer


def attend(module: Any, query: Any, key: Any, value: Any, mask: None, scaling: float, **tree: Any) -> tuple[Any, None]:
    """A chain's queries are the last tokens of its path from the root. It has no sliding window."""
    outputs = []
    chains = (pairwise(tree[name].tolist()) for name in ("tree_cu_chains_q", "tree_cu_chains_k"))
    for (start, stop), (first, last) in zip(*chains):
        path = tree["tree_kv_index"][first:last]
        seen = torch.ones(stop - start, len(path), dtype=torch.bool).tril(len(path) - (stop - start))
        parts = query[:, :, start:stop], key[:, :, path], value[:, :, path]
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*parts, seen, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, 2).transpose(1, 2), None


def install() -> None:
    trainer.tree_attention = attend
    trainer.get_peak_flops_per_device = lambda *_: None
