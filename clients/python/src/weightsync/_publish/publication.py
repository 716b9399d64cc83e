"""What one call of `publish`, `async_publish` or `contribute` sends."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from .._control.arguments import Selector, cast_name, metric_pairs, milliseconds, select, whole_number
from .._control.daemon import model_path
from .._control.frames import Layout
from .._errors import BadArgumentError, BadTensorError, quote, warn
from .._tensors.names import is_wrapped, matches
from .._tensors.slot import Slot
from .._tensors.weights import Weights, slot_of, tensors_of
from .offer import Head, Offer, offer_of, saved_files
from .upload import Owners, Upload, facts_of, in_order, list_tensors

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


def _casts(slots: Mapping[str, Slot], options: PublishOptions, head: Head | None) -> dict[str, str]:
    """Those that are made here, so that what is compared is what the version will hold.

    The daemon makes the rest. It knows which scales a cast spares, and torch would round f64 twice.
    """
    cast, keep, layout = cast_name(options.dtype), _patterns(options), head.layout if head else {}
    if not cast:
        return {}
    spared = {
        slot.memory
        for name, slot in slots.items()
        if any(matches(name, pattern) for pattern in keep)
        or (_MAY_BE_SPARED.search(name) and (name not in layout or layout[name].dtype != cast))
    }
    floats = ("F16", "BF16", "F32")
    return {name: cast for name, slot in slots.items() if slot.dtype in floats and slot.memory not in spared}


def publication(
    model: str, weights: Weights, options: PublishOptions, head: Head | None, sharded: bool = False
) -> tuple[Upload, Owners]:
    _check(options)
    offer = offer_of(weights, head, options.subfolder)
    variants = {name: dtype for name, dtype in offer.variants.items() if offer.slots[name].converts(dtype)}
    layout, owners = list_tensors(offer.slots, variants | _casts(offer.slots, options, head), head, sharded)
    return _upload(model, options, head, offer, layout), owners


def pairs_publication(
    model: str,
    pairs: Iterator[tuple[str, Any]],
    options: PublishOptions,
    head: Head | None,
    compare: Callable[[Owners], None],
) -> Upload:
    """Each tensor goes to `compare`, and is let go of, before the next is asked for."""
    _check(options)
    if options.subfolder is not None:
        raise BadArgumentError("Pairs go under their own names. To use `subfolder`, give a dict or a module.")
    layout: Layout = {}
    for name, value in pairs:
        slots = {key: slot_of(key, tensor) for key, tensor in tensors_of({name: value}, False).items()}
        if not slots:
            warn(f"Left out extra state that is no tensor: {quote(name)}.")
        elif name in layout:
            raise BadTensorError(f"Two tensors are named {quote(name)}. Give each once.")
        one, owners = list_tensors(slots, _casts(slots, options, head), None, False)
        layout |= one
        compare(owners)
        del value, slots, owners
    if wrapped := next(filter(is_wrapped, layout), None):
        warn(f"Names such as {quote(wrapped)} keep their wrapper's prefix, so a library will not find them.")
    return _upload(model, options, head, Offer({}), {name: layout[name] for name in in_order(layout, head)})


def _check(options: PublishOptions) -> None:
    if not cast_name(options.dtype) and _patterns(options):
        raise BadArgumentError("`keep_dtype` needs `dtype`.")
    if options.tokenizer is not None and not hasattr(options.tokenizer, "save_pretrained"):
        raise BadArgumentError(
            "`tokenizer` must have save_pretrained(), as Transformers' tokenizers and processors do."
        )
    if options.base is not None and not isinstance(options.base, str):
        raise BadArgumentError(f'`base` is text such as "other@3": a model and its version, not {quote(options.base)}.')


def _upload(model: str, options: PublishOptions, head: Head | None, offer: Offer, layout: Layout) -> Upload:
    tokenizer, files = options.tokenizer, options.files
    added = offer.files() | ({} if tokenizer is None else saved_files(tokenizer.save_pretrained))
    query = {
        "step": None if options.step is None else whole_number(options.step),
        "dtype": cast_name(options.dtype),
        "wait": bool(options.wait),
        "wait_for": copy(options.wait_for),
        "timeout": milliseconds(options.timeout),
        "expect": select(options.expect),
        "keep_dtype": _patterns(options) or None,
        "keep_files": True if added and files is None else None,
        "partial": bool(options.partial) or offer.keeps_rest,
        "ignore": copy(options.ignore) or None,
        "new_layout": bool(options.new_layout),
        "allow_non_finite": bool(options.allow_non_finite),
        "base": options.base,
    }
    facts = facts_of(options.metadata, {**added, **(files or {})} if added else files)
    known = head.layout if head and options.base is None else {}
    patchable = {name for name, spec in layout.items() if name in known and known[name][1:] == spec[1:]}
    return Upload(model_path(model, "versions"), query, facts, layout, patchable)


def contributed_as(own: str, model: str) -> str:
    """The dtype in which a float is handed over. The daemon must see a step that the model's dtype would round away."""
    return "F32" if own in ("F32", "F64") and model in ("BF16", "F16") else model


def contributed(
    path: str, query: Mapping[str, object], slots: Mapping[str, Slot], head: Head, sharded: bool
) -> tuple[Upload, Owners]:
    dtypes = {
        name: contributed_as(slots[name].dtype, spec.dtype)
        for name, spec in head.layout.items()
        if name in slots and slots[name].converts(spec.dtype)
    }
    layout, owners = list_tensors(slots, dtypes, head, sharded)
    return Upload(path, query, {}, layout, set(dtypes)), owners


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
) -> tuple[Upload, Owners]:
    offer = offer_of(weights, head, subfolder)
    query = {
        "base": select(base),
        "samples": float(samples),
        "metrics": metric_pairs(metrics),
        "wait": bool(wait),
        "timeout": milliseconds(timeout),
        "partial": bool(partial) or offer.keeps_rest,
    }
    return contributed(model_path(model, "contributions"), query, offer.slots, head, sharded)
