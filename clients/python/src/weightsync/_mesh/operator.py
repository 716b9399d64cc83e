"""The calls that steer a model and move no weights: merge rounds, channels, holds and deletion."""

import json
import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any
from urllib.parse import quote as percent_encode

from .. import _records as records
from .._control.arguments import Selector, followers, milliseconds, select
from .._control.daemon import Daemon, model_path
from .._errors import BadArgumentError, quote
from .._publish.publisher import Publisher
from .._records import Channel, Deleted, Logged, Policy, Promoted, Promotion, Round, Version, VersionRef, parse_version


def _ref(given: dict[str, Any] | None) -> VersionRef | None:
    return parse_version(VersionRef, given) if given else None


def _channel_path(model: str, channel: str) -> str:
    if not isinstance(channel, str) or not channel:
        raise BadArgumentError("The second argument must be the channel's name, as text that is not empty.")
    return model_path(model, f"channels/{percent_encode(channel, safe='', errors='surrogatepass')}")


class OperatorCalls:
    """The part of `Mesh` for operators. A call that changes what nodes serve first waits for `async_publish`."""

    _daemon: Daemon
    _publisher: Publisher

    def promote(
        self,
        model: str,
        channel: str,
        *,
        at: Selector | None = None,
        wait: bool = False,
        wait_for: int | str | Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> Promoted:
        """Points a channel at a version, by default the head. It may go backwards. It waits as `publish` does."""
        given = {"at": select(at), "wait": bool(wait), "waitFor": followers(wait_for), "timeout": milliseconds(timeout)}
        body = {key: value for key, value in given.items() if value is not None}
        reply = self._steer("PUT", model, _channel_path(model, channel), body)
        return replace(parse_version(Promoted, reply), previous=_ref(reply["previous"]))

    def clear_channel(self, model: str, channel: str) -> None:
        """Lets the channel's version be reclaimed. Nodes that serve it stay where they are."""
        self._steer("DELETE", model, _channel_path(model, channel))

    def channels(self, model: str) -> dict[str, Channel]:
        """By name."""
        reply = self._daemon.get(model_path(model, "channels"))
        return {
            each["name"]: Channel(
                each["name"],
                _ref(each["version"]),
                [Promotion(_ref(one["version"]), one["by"], one["time"]) for one in each["promotions"]],
            )
            for each in reply["channels"]
        }

    def hold(self, model: str) -> Version:
        """Keeps this node at the version that it serves, across restarts too, until `resume`."""
        return parse_version(Version, self._steer("PUT", model, model_path(model, "hold")))

    def resume(self, model: str) -> bool:
        """Says whether it was held."""
        return bool(self._steer("DELETE", model, model_path(model, "hold"))["wasHeld"])

    def delete(self, model: str) -> Deleted:
        """Retires the model from the whole mesh, without asking. Only pinned versions stay."""
        reply = self._steer("DELETE", model, model_path(model, "").removesuffix("/"))
        self._publisher.baselines.by_model.pop(model, None)
        return Deleted(reply["model"], parse_version(VersionRef, reply["last"]), reply["pins"])

    def set_policy(self, model: str, **changes: float | str | Sequence[str] | None) -> Policy:
        """Changes the given fields of `Policy`, for the whole mesh. Only a writer may."""
        names = [each.name for each in fields(Policy)]
        given: dict[str, Any] = {}
        for name, value in changes.items():
            if name not in names:
                raise BadArgumentError(f"A policy has no field {quote(name)}. It has {', '.join(names)}.")
            given[records.camel_case(name)] = value
            if name in records.DURATIONS and isinstance(value, int | float) and math.isfinite(value):
                given[records.camel_case(name)] = math.ceil(value * 1000)
        try:
            json.dumps(given, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise BadArgumentError(f"A policy holds finite numbers, text and lists of text: {error}.") from None
        return records.parse_policy(self._daemon.call("PATCH", model_path(model, "policy"), body=given))

    def round(self, model: str) -> Round:
        """The open round, as the writer that will merge it sees it."""
        return records.parse_round(self._daemon.get(model_path(model, "round")))

    def log(self, model: str, *, limit: int = 50) -> list[Logged]:
        """The current branch, newest first."""
        reply = self._daemon.get(model_path(model, "log"), {"limit": limit})
        return [parse_version(Logged, each) for each in reply["versions"]]

    def _steer(self, method: str, model: str, path: str, body: object = None) -> Any:
        self._publisher.background.wait(model)
        return self._daemon.call(method, path, body=body, patience=None)
