"""What one call of `publish` or `async_publish` sends."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from ._arguments import Selector, cast_name, milliseconds, select, whole_number
from ._daemon import model_path
from ._errors import BadArgumentError
from ._offer import Head, offer_of, saved_files
from ._upload import Upload, upload_of
from ._weights import Weights

_MAY_BE_SPARED = re.compile("scale|absmax|amax|quant_map")


@dataclass(frozen=True, kw_only=True)
class PublishOptions:
    """The keyword arguments of `Mesh.publish`."""

    step: int | None = None
    dtype: object = None
    wait: bool = False
    wait_for: int | Sequence[str] | None = None
    timeout: float | None = None
    expect: Selector | None = None
    partial: bool = False
    ignore: Sequence[str] = ()
    new_layout: bool = False
    allow_non_finite: bool = False
    metadata: Mapping[str, str] | None = None
    files: Mapping[str, bytes] | None = None
    tokenizer: Any = None
    keep_dtype: Sequence[str] = ()
    subfolder: str | None = None


def publication(model: str, weights: Weights, options: PublishOptions, find_head: Callable[[], Head | None]) -> Upload:
    path = model_path(model, "versions")
    cast = cast_name(options.dtype)
    keep = [options.keep_dtype] if isinstance(options.keep_dtype, str) else list(options.keep_dtype)
    tokenizer, files = options.tokenizer, options.files
    if keep and not cast:
        raise BadArgumentError("`keep_dtype` needs `dtype`.")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise BadArgumentError(
            "`tokenizer` must have save_pretrained(), as Transformers' tokenizers and processors do."
        )
    offer = offer_of(weights, None if options.new_layout else find_head(), options.subfolder)
    dtypes = {name: dtype for name, dtype in offer.variants.items() if offer.slots[name].converts(dtype)}
    # Casting f32 here halves what leaves the device. The daemon casts the rest, and knows what a cast spares.
    if cast and not keep:
        dtypes |= {
            name: cast for name, slot in offer.slots.items() if slot.dtype == "F32" and not _MAY_BE_SPARED.search(name)
        }
    added = offer.files() | ({} if tokenizer is None else saved_files(tokenizer.save_pretrained))
    query = {
        "step": None if options.step is None else whole_number(options.step),
        "dtype": cast,
        "wait": bool(options.wait),
        "wait_for": copy(options.wait_for),
        "timeout": milliseconds(options.timeout),
        "expect": select(options.expect),
        "keep_dtype": keep or None,
        "keep_files": True if added and files is None else None,
        "partial": bool(options.partial) or offer.keeps_rest,
        "ignore": copy(options.ignore) or None,
        "new_layout": bool(options.new_layout),
        "allow_non_finite": bool(options.allow_non_finite),
    }
    return upload_of(path, query, offer.slots, dtypes, options.metadata, {**added, **(files or {})} if added else files)
