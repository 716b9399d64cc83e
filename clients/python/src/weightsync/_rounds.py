"""The calls about merge rounds."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from ._daemon import Body, Daemon, model_path
from ._errors import BadArgumentError, quote
from ._records import DURATIONS, Logged, Policy, Round, camel_case, parse_policy, parse_round, parse_version


def contributed_as(own: str, model: str) -> str:
    """The dtype in which a float is handed over. The daemon must see a step that the model's dtype would round away."""
    return "F32" if own in ("F32", "F64") and model in ("BF16", "F16") else model


def metric_pairs(metrics: Mapping[str, float] | None) -> list[str]:
    """As the route takes them. A value may be anything that `float` takes, such as a tensor of one element."""
    try:
        return [f"{name}={float(value)!r}" for name, value in (metrics or {}).items()]
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise BadArgumentError("Metrics map names to single numbers, as in {'loss': 1.83}.") from None


class Rounds:
    """Part of `Mesh`."""

    _daemon: Daemon

    def set_policy(self, model: str, **changes: float | str | Sequence[str] | None) -> Policy:
        """Changes the given fields of `Policy`, for the whole mesh. Only a writer may."""
        names = [each.name for each in fields(Policy)]
        given: dict[str, Any] = {}
        for name, value in changes.items():
            if name not in names:
                raise BadArgumentError(f"A policy has no field {quote(name)}. It has {', '.join(names)}.")
            given[camel_case(name)] = value
            if name in DURATIONS and isinstance(value, int | float) and math.isfinite(value):
                given[camel_case(name)] = math.ceil(value * 1000)
        try:
            text = json.dumps(given, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise BadArgumentError(f"A policy holds finite numbers, text and lists of text: {error}.") from None
        body = Body(len(text), [text], {"Content-Type": "application/json"})
        return parse_policy(self._daemon.call("PATCH", model_path(model, "policy"), body=body))

    def round(self, model: str) -> Round:
        """The open round, as the writer that will merge it sees it."""
        return parse_round(self._daemon.repeating(lambda: self._daemon.call("GET", model_path(model, "round"))))

    def log(self, model: str, *, limit: int = 50) -> list[Logged]:
        """The current branch, newest first."""
        reply = self._daemon.repeating(lambda: self._daemon.call("GET", model_path(model, "log"), {"limit": limit}))
        return [parse_version(Logged, each) for each in reply["versions"]]
