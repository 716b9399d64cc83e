"""Weights that come as pairs of a name and a tensor, and are sent as they come."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ._errors import BadArgumentError, BadTensorError, error_of, quote
from ._names import is_wrapped
from ._offer import Offer
from ._publication import PublishOptions, casts_of, publication_of
from ._slot import Array
from ._upload import Upload, upload_of
from ._warnings import warn
from ._weights import Weights, is_dtensor, is_mapping, slot_of, tensors_of

Pairs = Iterable[tuple[str, Any]]


def _checked(pair: object) -> tuple[str, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise BadArgumentError(f"Give pairs of a name and a tensor, as from items(), not a {type(pair).__name__}.")
    return pair[0], pair[1]


def split_pairs(weights: Any) -> tuple[Weights, Iterator[tuple[str, Any]] | None]:
    """The weights, or else their pairs. Pairs that begin with a DTensor become a dict, which holds only shards."""
    is_iterable = isinstance(weights, Iterable) and not isinstance(weights, Mapping | str | bytes)
    if not is_iterable or not is_mapping(weights) or hasattr(weights, "shape"):
        return weights, None
    pairs = map(_checked, weights)
    with suppress(StopIteration):
        first = [next(pairs)]
        if is_dtensor(first[0][1]):
            return dict(chain(first, pairs)), None
        # Popped, so that nothing here keeps the first tensor once it is sent.
        return {}, chain((first.pop() for _ in range(1)), pairs)
    raise BadArgumentError("There are no tensors to publish.")


def pairs_publication(model: str, pairs: Iterator[tuple[str, Any]], options: PublishOptions) -> Upload:
    if options.subfolder is not None:
        raise BadArgumentError("Pairs go under their own names. To use `subfolder`, give a dict or a module.")
    upload = publication_of(model, options, lambda: (Offer({}), {}))

    def parts() -> Iterator[Array]:
        has_warned = False
        while pair := _next(pairs):
            name = pair[0]
            if is_dtensor(pair[1]):
                raise BadTensorError(f"Tensor {quote(name)} is a DTensor, and the first was not. Give a dict of them.")
            slots = {key: slot_of(key, tensor) for key, tensor in tensors_of(dict([pair]), False).items()}
            if not slots:
                warn(f"Left out extra state that is no tensor: {quote(name)}.")
            elif is_wrapped(name) and not has_warned:
                has_warned = True
                warn(f"Names such as {quote(name)} keep their wrapper's prefix, so a library will not find them.")
            part = upload_of(upload.path, {}, slots, casts_of(slots, options, None))
            yield np.frombuffer(part.header, np.uint8)
            yield from part.chunks
            del pair, slots, part
        yield np.zeros(8, np.uint8)

    return replace(upload, query={**upload.query, "parts": True}, chunks=parts(), is_exact=False)


def _next(pairs: Iterator[tuple[str, Any]]) -> tuple[str, Any] | None:
    try:
        return next(pairs, None)
    except (ConnectionError, TimeoutError) as cause:
        # As they are, they would be taken for the daemon's.
        raise error_of("aborted", f"The iterator failed, and nothing was published: {cause}") from cause
