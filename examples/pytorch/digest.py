"""Lets processes compare their weights bit for bit."""

import hashlib
from collections.abc import Mapping

import torch


def digest(state: Mapping[str, torch.Tensor]) -> str:
    """The SHA-256 of every name, dtype, shape and byte."""
    sha = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        sha.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        sha.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return sha.hexdigest()
