"""A few values of each tensor of an adapter's base, which tell another base from a cast or quantised copy."""

import base64
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._tensors.partitioned import parameter_of
from .._tensors.quantized import dequantized
from .._tensors.slot import is_dtensor, shard_of
from .._tensors.weights import slot_of
from .settings import Difference

Held = tuple[Any, str]
"""A module, and the name of one of its parameters."""

MOST_TENSORS = 256
_RUNS, _RUN = 4, 8
_CAST, _QUANTISED = 0.01, 0.75
"""How far copies may lie apart, over their size. bf16 is within 0.004, 4 bits about 0.1, and other weights 1.4."""


def stored(module: Any, key: str) -> Any:
    """Accelerate keeps a parameter that it has offloaded in host memory, or reads it from disk."""
    tensor, offloaded = parameter_of(module, key), getattr(vars(module).get("_hf_hook"), "weights_map", None)
    return offloaded[key] if tensor.is_meta and offloaded is not None else tensor


def sample(module: Any, key: str) -> str | None:
    """The letter q if it is quantised and else f, then f32 in base64, with NaN for what another rank holds."""
    tensor = stored(module, key)
    values = dequantized(module, tensor)
    is_packed = tensor.element_size() < 2 or not tensor.is_floating_point()
    # To be flattened with others, 4-bit weights pass for floats.
    is_packed |= is_dtensor(tensor) and "quant_state" in vars(module)
    if shard_of(tensor).is_meta or not tensor.numel() or (values is None and is_packed):
        return None
    slot = slot_of(key, tensor if values is None else values)
    size, found = math.prod(slot.shape), np.full((_RUNS, _RUN), np.nan, "<f4")
    for at, run in enumerate(found):
        start = size * (2 * at + 1) // (2 * _RUNS)
        stop = min(size, start + _RUN)
        if not slot.region or slot.region.before(stop) - slot.region.before(start) == stop - start:
            run[: stop - start] = np.array(slot.read("F32", start, stop).tolist(), "<i4").view("<f4")
    return ("f" if values is None else "q") + base64.b64encode(found.tobytes()).decode()


def unlike(theirs: Mapping[str, str], ours: Mapping[str, Held]) -> Iterator[Difference]:
    """The first tensor that both have, and that is no copy."""
    for name in theirs:
        if name in ours and (own := sample(*ours[name])):
            pair = np.array([np.frombuffer(base64.b64decode(each[1:]), "<f4") for each in (theirs[name], own)], "f8")
            one, other = pair[:, np.isfinite(pair).all(0)]
            limit = _QUANTISED if "q" in (theirs[name][0], own[0]) else _CAST
            # f16 has no bits to spare for the smallest values.
            if math.dist(one, other) > limit * max(math.hypot(*one), math.hypot(*other)) + 1e-6:
                at = abs(one - other).argmax()
                yield f"base.{name}", f"{one[at]:.4g}", f"{other[at]:.4g}"
                return
