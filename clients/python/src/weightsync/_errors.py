"""The daemon's errors, under its codes. The causes that a program is likely to handle have a class of their own."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

_LISTED = 8

log = logging.getLogger("weightsync")
log.addHandler(logging.NullHandler())


class WeightSyncWarning(UserWarning):
    """The call went on, but may not do what was meant."""


def warn(message: str) -> None:
    log.warning("%s", message)
    warnings.warn(message, WeightSyncWarning, stacklevel=2)


class WeightSyncError(Exception):
    """The message names the cause and the remedy. `retryable` says whether the same call may succeed later."""

    code: str = "internal"
    retryable: bool = False

    def __init_subclass__(cls, code: str | None = None, retryable: bool = False) -> None:
        if code:
            cls.code, cls.retryable = code, retryable

    def __init__(self, message: str, *, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details: dict[str, Any] = dict(details or {})


class NoDaemonError(WeightSyncError, ConnectionError, code="no_daemon", retryable=True):
    """With `details["reached"]`, the daemon went away during the call, which may have taken effect."""


class WaitTimeoutError(WeightSyncError, TimeoutError, code="timeout", retryable=True): ...


class StoppedError(WeightSyncError, code="stopped", retryable=True): ...


class NotFoundError(WeightSyncError, code="not_found"): ...


class ForbiddenError(WeightSyncError, code="forbidden"): ...


class HeadMovedError(WeightSyncError, code="head_moved"): ...


class StaleBaseError(WeightSyncError, code="stale_base"): ...


class NonFiniteError(WeightSyncError, code="non_finite"): ...


class LayoutMismatchError(WeightSyncError, code="layout_mismatch"):
    """Names, dtypes or ties differ; or shapes do, and `code` is `shape_mismatch`."""


class NotServingError(WeightSyncError, code="not_serving", retryable=True):
    """An engine or a client could not load the version. After a wait, `details["laggards"]` says where and why."""


class NotInMemoryError(WeightSyncError, code="not_in_memory"): ...


class RankLostError(WeightSyncError, code="rank_lost"):
    """One of the ranks that share a call has died, or has not made it in time."""


class BadTensorError(WeightSyncError, ValueError, code="bad_tensor"): ...


class BadArgumentError(WeightSyncError, ValueError, code="bad_argument"): ...


_CLASSES = {named.code: named for named in WeightSyncError.__subclasses__()} | {"shape_mismatch": LayoutMismatchError}


def error_of(code: str, message: str, retryable: bool = False, details: Any = None) -> WeightSyncError:
    error = _CLASSES.get(code, WeightSyncError)(message, details=details)
    error.code, error.retryable = code, retryable
    return error


def quote(name: object) -> str:
    """A name as it stands in a message: quoted, printable and of bounded length."""
    text = str(name)
    return repr(text if len(text) <= 200 else f"{text[:200]}…")


def describe(cause: BaseException | str) -> str:
    if isinstance(cause, WeightSyncError | str):
        return str(cause) or "No cause was given."
    return f"{type(cause).__name__}: {cause}"


def named(error: Exception) -> WeightSyncError:
    if isinstance(error, WeightSyncError):
        return error
    result = WeightSyncError(f"It failed with {describe(error)}")
    result.__cause__ = error
    return result


def listed(items: Iterable[str]) -> str:
    every = list(items)
    return ", ".join(every[:_LISTED]) + (f" and {len(every) - _LISTED} more" if len(every) > _LISTED else "")
