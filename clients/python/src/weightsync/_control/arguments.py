"""The callers' arguments, as the daemon's routes take them."""

import operator
from collections.abc import Mapping, Sequence

from .._errors import BadArgumentError, quote
from .._records import VersionRef
from .._tensors.dtypes import DTYPES
from .daemon import Deadline

_MAX_LAG = 1024

Selector = int | str | VersionRef
"""A `seq`, an id or its start, the name of a pin or a channel, or a version."""


def select(version: Selector | None) -> int | str | None:
    return (version.id if version.seq else 0) if isinstance(version, VersionRef) else version


def followers(wait_for: int | str | Sequence[str] | None) -> int | list[str] | None:
    """A number of them, or their names or peer ids."""
    if isinstance(wait_for, str):
        return int(wait_for) if wait_for.isdecimal() else [wait_for]
    return wait_for if wait_for is None or isinstance(wait_for, int) else list(wait_for)


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else Deadline(seconds).milliseconds


def whole_number(step: int, what: str = "A step") -> int:
    try:
        return operator.index(step)
    except TypeError:
        raise BadArgumentError(f"{what} is a whole number, not {quote(step)}.") from None


def versions_behind(max_lag: int) -> int:
    if not 0 <= (count := whole_number(max_lag, "`max_lag`")) <= _MAX_LAG:
        raise BadArgumentError(f"`max_lag` is a number of versions from 0 to {_MAX_LAG}, not {count}.")
    return count


def metric_pairs(metrics: Mapping[str, float] | None) -> list[str]:
    """As the route takes them. A value may be anything that `float` takes, such as a tensor of one element."""
    try:
        return [f"{name}={float(value)!r}" for name, value in (metrics or {}).items()]
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise BadArgumentError("Metrics map names to single numbers, as in {'loss': 1.83}.") from None


def cast_name(dtype: object) -> str | None:
    if dtype is None:
        return None
    given = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    name = DTYPES.get(given, given.upper())
    if name not in ("BF16", "F16", "F32"):
        raise BadArgumentError(f"Floats can be cast to 'bf16', 'f16' or 'f32', not to {quote(given)}.")
    return name
