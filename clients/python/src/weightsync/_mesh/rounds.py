"""The calls about merge rounds."""

import json
import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from .._control.daemon import Daemon, model_path
from .._errors import BadArgumentError, quote
from .._records import DURATIONS, Logged, Policy, Round, camel_case, parse_policy, parse_round, parse_version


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
            json.dumps(given, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise BadArgumentError(f"A policy holds finite numbers, text and lists of text: {error}.") from None
        return parse_policy(self._daemon.call("PATCH", model_path(model, "policy"), body=given))

    def round(self, model: str) -> Round:
        """The open round, as the writer that will merge it sees it."""
        return parse_round(self._daemon.get(model_path(model, "round")))

    def log(self, model: str, *, limit: int = 50) -> list[Logged]:
        """The current branch, newest first."""
        reply = self._daemon.get(model_path(model, "log"), {"limit": limit})
        return [parse_version(Logged, each) for each in reply["versions"]]
