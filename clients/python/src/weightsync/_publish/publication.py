"""What one call of `publish`, `async_publish` or `contribute` sends."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .._control.arguments import Selector, cast_name, milliseconds, select, versions_behind, whole_number
from .._control.daemon import Query, model_path
from .._control.frames import Layout
from .._errors import BadArgumentError, BadTensorError, LayoutMismatchError, NonFiniteError, listed, quote, warn
from .._patches.baseline import Step
from .._tensors.names import matches
from .._tensors.slot import CHUNK_ELEMENTS, Slot
from .._tensors.weights import Weights, slot_of, tensors_of
from .offer import Head, Offer, offer_of, saved_files, warn_of_wrappers
from .upload import Owners, Upload, facts_of, in_order, list_tensors

if TYPE_CHECKING:
    from .fp8.quantizer import Quantizer

_MAY_BE_SPARED = re.compile("scale|absmax|amax|quant_map")
_OVERFLOWS = {"F16": 0x477FF000, "BF16": 0x7F7F8000}
"""The bits of the least f32 that each rounds to infinity."""


@dataclass(frozen=True, kw_only=True)
class PublishOptions:
    """The keyword arguments of `Mesh.publish`."""

    step: int | None = None
    dtype: object = None
    wait: bool = False
    wait_for: int | Sequence[str] | None = None
    max_lag: int | None = None
    timeout: float | None = None
    resumes: Selector | None = None
    expect: Selector | None = None
    partial: bool = False
    ignore: Sequence[str] = ()
    new_layout: bool = False
    allow_non_finite: bool = False
    metadata: Mapping[str, str] | None = None
    files: Mapping[str, bytes] | None = None
    tokenizer: Any = None
    keep_dtype: Sequence[str] = ()
    quantize: str | None = None
    unquantized: Sequence[str] = ()
    subfolder: str | None = None
    adapter: str | None = None
    base: str | None = None


def _patterns(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _casts(slots: Mapping[str, Slot], options: PublishOptions, head: Head | None) -> dict[str, str]:
    """Those that are made here, so that what is compared is what the version will hold.

    The daemon makes the rest. It knows which scales a cast spares, and torch would round f64 twice.
    """
    cast, keep, layout = cast_name(options.dtype), options.keep_dtype, head.layout if head else {}
    if not cast:
        return {}
    spared = {
        slot.memory
        for name, slot in slots.items()
        if any(matches(name, pattern) for pattern in keep)
        or (_MAY_BE_SPARED.search(name) and (name not in layout or layout[name].dtype != cast))
    }
    floats = ("F16", "BF16", "F32")
    casts = {name: cast for name, slot in slots.items() if slot.dtype in floats and slot.memory not in spared}
    for name in casts if cast in _OVERFLOWS and not options.allow_non_finite else ():
        # The daemon refuses a new infinity in the head's tensors, and for bf16 that is enough.
        if slots[name].dtype not in (cast, "F16") and (cast == "F16" or name not in layout):
            _check_range(name, slots[name].local, cast)
    return casts


def _check_range(name: str, slot: Slot, cast: str) -> None:
    size, step = math.prod(slot.shape), CHUNK_ELEMENTS * (1 if slot.device is None else 32)
    for start in range(0, size, step):
        magnitudes = slot.read("F32", start, min(size, start + step)) & 0x7FFFFFFF
        if magnitudes.max() >= _OVERFLOWS[cast] and (magnitudes[magnitudes < 0x7F800000] >= _OVERFLOWS[cast]).any():
            remedy = "Spare it with `keep_dtype`, or if that is meant, pass allow_non_finite=True."
            raise NonFiniteError(f"Tensor {quote(name)} has a value that would be infinite in {cast}. {remedy}")


def publication(
    model: str, weights: Weights, options: PublishOptions, head: Head | None, sharded: bool = False
) -> tuple[Upload, Owners]:
    options, head, fp8 = _checked(options, head)
    offer = offer_of(weights, fp8.head if fp8 else head, options.subfolder, options.adapter)
    files = _files(offer, options)
    if fp8:
        fp8.plan(offer, files, options.files is None)
        offer.slots = fp8.slots(offer.slots)
    if cast := cast_name(options.dtype):
        options = replace(options, keep_dtype=[*options.keep_dtype, *offer.kept_wide(cast)])
    variants = {name: dtype for name, dtype in offer.variants.items() if offer.slots[name].converts(dtype)}
    layout, owners = list_tensors(offer.slots, variants | _casts(offer.slots, options, head), head, sharded)
    return _upload(model, options, head, offer, layout, files | (fp8.files(layout) if fp8 else {})), owners


def compared(model: str, weights: Any, options: PublishOptions, head: Head | None, step: Step) -> Upload:
    """Of an iterator, each tensor is compared, and let go of, before the next is asked for."""
    if not isinstance(weights, Iterator):
        upload, owners = publication(model, weights, options, head)
        step.compare(owners)
        return upload
    options, head, fp8 = _checked(options, head)
    if options.subfolder is not None or options.adapter is not None:
        raise BadArgumentError("Pairs go under their own names. For `subfolder` or `adapter`, give a dict or a module.")
    layout: Layout = {}
    offer = Offer({})
    files = _files(offer, options)
    if fp8:
        fp8.plan(offer, files, options.files is None)
    named = fp8.head if fp8 else head
    for name, value in weights:
        tensors = tensors_of({name: value}, False)
        slots, used = named.converted(tensors) if named else ({}, set())
        slots |= {key: slot_of(key, tensor) for key, tensor in tensors.items() if key not in used}
        if not slots:
            warn(f"Left out extra state that is no tensor: {quote(name)}.")
        elif not layout.keys().isdisjoint(slots):
            raise BadTensorError(f"Two tensors are named {quote(name)}. Give each once.")
        slots = fp8.slots(slots) if fp8 else slots
        one, owners = list_tensors(slots, _casts(slots, options, head), None, False)
        layout |= one
        step.compare(owners, is_all=False)
        del value, tensors, slots, owners
    warn_of_wrappers(layout)
    layout = {name: layout[name] for name in in_order(layout, head)}
    return _upload(model, options, head, offer, layout, files | (fp8.files(layout) if fp8 else {}))


def _checked(options: PublishOptions, head: Head | None) -> "tuple[PublishOptions, Head | None, Quantizer | None]":
    """With `quantize`, the rest goes in bf16, since every f32 value moves at every step."""
    dtype = "bf16" if options.quantize and options.dtype is None else options.dtype
    options = replace(options, dtype=dtype, keep_dtype=_patterns(options.keep_dtype))
    if options.quantize not in (None, "fp8"):
        raise BadArgumentError(f"`quantize` is 'fp8' or None, not {quote(options.quantize)}.")
    if options.unquantized and not options.quantize:
        raise BadArgumentError("`unquantized` needs `quantize`.")
    if not cast_name(options.dtype) and options.keep_dtype:
        raise BadArgumentError("`keep_dtype` needs `dtype`.")
    if options.tokenizer is not None and not hasattr(options.tokenizer, "save_pretrained"):
        raise BadArgumentError("`tokenizer` must have save_pretrained(), as those of Transformers do.")
    if options.base is not None and not isinstance(options.base, str):
        raise BadArgumentError(f'`base` is text such as "other@3": a model and its version, not {quote(options.base)}.')
    if not options.quantize:
        return options, head, None
    if not find_spec("torch"):
        raise BadArgumentError("`quantize` needs torch. Install it.")
    from .fp8.quantizer import Quantizer

    fp8 = Quantizer(head, [*options.keep_dtype, *_patterns(options.unquantized)])
    return options, head if fp8.head else None, fp8


def _files(offer: Offer, options: PublishOptions) -> dict[str, bytes]:
    tokenizer = {} if options.tokenizer is None else saved_files(options.tokenizer.save_pretrained)
    return {**offer.files(), **tokenizer, **(options.files or {})}


def check_placed(given: Layout, head: Head | None, ignore: Sequence[str]) -> None:
    """Of a partial upload, the daemon drops what the head has no name for."""
    placed = {spec.owner for name, spec in given.items() if not head or name in head.layout}
    prefixes = ignore if isinstance(ignore, str) else tuple(ignore)
    if lost := [name for name, spec in given.items() if spec.owner not in placed and not name.startswith(prefixes)]:
        raise LayoutMismatchError(
            f"The model has no place for {listed(map(quote, lost))}. If its library saves other names, give the "
            "module itself. If these are meant to stay behind, name them in `ignore`.",
            details={"missing": [], "unexpected": lost},
        )


def _upload(
    model: str, options: PublishOptions, head: Head | None, offer: Offer, layout: Layout, files: dict[str, bytes]
) -> Upload:
    check_placed(layout, head if options.partial else None, options.ignore)
    query = {
        "step": None if options.step is None else whole_number(options.step),
        "dtype": cast_name(options.dtype),
        "wait": bool(options.wait),
        "wait_for": copy(options.wait_for),
        "timeout": milliseconds(options.timeout),
        "max_lag": None if options.max_lag is None else versions_behind(options.max_lag),
        "resumes": select(options.resumes),
        "expect": select(options.expect),
        "keep_dtype": options.keep_dtype or None,
        "keep_files": True if files and options.files is None else None,
        "partial": bool(options.partial) or offer.keeps_rest,
        "ignore": copy(options.ignore) or None,
        "new_layout": bool(options.new_layout),
        "allow_non_finite": bool(options.allow_non_finite),
        "base": options.base,
    }
    facts = facts_of(options.metadata, files or options.files)
    known = head.layout if head and options.base is None else {}
    patchable = {name for name, spec in layout.items() if name in known and known[name][1:] == spec[1:]}
    return Upload(model_path(model, "versions"), query, facts, layout, patchable, offer.buffers())


def contributed_as(own: str, model: str) -> str:
    """The dtype in which a float is handed over. The daemon must see a step that the model's dtype would round away."""
    return "F32" if own in ("F32", "F64") and model in ("BF16", "F16") else model


def contribution(path: str, query: Query, offer: Offer, head: Head, sharded: bool) -> tuple[Upload, Owners]:
    slots = offer.slots
    dtypes = {
        name: contributed_as(slots[name].dtype, spec.dtype)
        for name, spec in head.layout.items()
        if name in slots and slots[name].converts(spec.dtype)
    }
    layout, owners = list_tensors(slots, dtypes, head, sharded)
    return Upload(path, query, {}, layout, set(dtypes), offer.buffers()), owners
