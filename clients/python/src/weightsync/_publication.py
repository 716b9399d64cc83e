"""What one call of `publish`, `async_publish` or `contribute` sends."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from ._arguments import Selector, cast_name, milliseconds, select, whole_number
from ._daemon import model_path
from ._errors import BadArgumentError, quote
from ._offer import Head, Offer, offer_of, saved_files
from ._rounds import contributed_as, metric_pairs
from ._slot import Slot
from ._target import matches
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
    base: str | None = None


def _patterns(options: PublishOptions) -> list[str]:
    return [options.keep_dtype] if isinstance(options.keep_dtype, str) else list(options.keep_dtype)


def casts_of(
    slots: Mapping[str, Slot], options: PublishOptions, head: Head | None, sharded: bool = False
) -> dict[str, str]:
    """The casts that are made here. The daemon makes the rest, and knows what a cast spares."""
    cast, keep = cast_name(options.dtype), _patterns(options)
    if not cast or (keep and not sharded):
        return {}
    if not sharded:
        # Casting f32 here halves what leaves the device.
        return {name: cast for name, slot in slots.items() if slot.dtype == "F32" and not _MAY_BE_SPARED.search(name)}
    # Ranks compare what the version will hold. torch would round f64 twice.
    specs = head.specs if head else {}
    spared = {
        slot.memory
        for name, slot in slots.items()
        if any(matches(name, pattern) for pattern in keep)
        or (_MAY_BE_SPARED.search(name) and specs.get(name, {}).get("dtype") != cast)
    }
    floats = ("F16", "BF16", "F32")
    return {name: cast for name, slot in slots.items() if slot.dtype in floats and slot.memory not in spared}


def _in_order(slots: dict[str, Slot], head: Head | None, partial: bool) -> dict[str, Slot]:
    """As the daemon reads them. What it will not read comes first, so that no version is made before all is sent."""
    places = {name: place for place, name in enumerate(head.specs if head else ())}
    return dict(sorted(slots.items(), key=lambda item: places.get(item[0], -1 if partial else len(places))))


def publication(
    model: str, weights: Weights, options: PublishOptions, find_head: Callable[[], Head | None], sharded: bool = False
) -> Upload:
    def make_offer() -> tuple[Offer, dict[str, str]]:
        head = None if options.new_layout else find_head()
        offer = offer_of(weights, head, options.subfolder)
        if sharded:
            offer.slots = _in_order(offer.slots, head, bool(options.partial))
        variants = {name: dtype for name, dtype in offer.variants.items() if offer.slots[name].converts(dtype)}
        return offer, variants | casts_of(offer.slots, options, head, sharded)

    return publication_of(model, options, make_offer)


def publication_of(
    model: str, options: PublishOptions, make_offer: Callable[[], tuple[Offer, dict[str, str]]]
) -> Upload:
    """The options are checked before `make_offer` is asked for the tensors and their casts."""
    path = model_path(model, "versions")
    cast, keep = cast_name(options.dtype), _patterns(options)
    tokenizer, files = options.tokenizer, options.files
    if keep and not cast:
        raise BadArgumentError("`keep_dtype` needs `dtype`.")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise BadArgumentError(
            "`tokenizer` must have save_pretrained(), as Transformers' tokenizers and processors do."
        )
    if options.base is not None and not isinstance(options.base, str):
        raise BadArgumentError(f'`base` is text such as "other@3": a model and its version, not {quote(options.base)}.')
    offer, dtypes = make_offer()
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
        "base": options.base,
    }
    return upload_of(path, query, offer.slots, dtypes, options.metadata, {**added, **(files or {})} if added else files)


def contribution(
    model: str,
    weights: Weights,
    head: Head,
    sharded: bool,
    *,
    base: Selector,
    samples: float,
    metrics: Mapping[str, float] | None,
    wait: bool,
    timeout: float | None,
    partial: bool,
    subfolder: str | None,
) -> Upload:
    offer = offer_of(weights, head, subfolder)
    slots = _in_order(offer.slots, head, bool(partial)) if sharded else offer.slots
    dtypes = {
        name: contributed_as(slots[name].dtype, spec["dtype"])
        for name, spec in head.specs.items()
        if name in slots and slots[name].converts(spec["dtype"])
    }
    query = {
        "base": select(base),
        "samples": float(samples),
        "metrics": metric_pairs(metrics),
        "wait": bool(wait),
        "timeout": milliseconds(timeout),
        "partial": bool(partial) or offer.keeps_rest,
    }
    return upload_of(model_path(model, "contributions"), query, slots, dtypes)
