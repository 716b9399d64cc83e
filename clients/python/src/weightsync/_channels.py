"""Channels, holds and deletion."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote as percent_encode

from ._arguments import Selector, followers, milliseconds, select
from ._background import Background
from ._daemon import Body, Daemon, model_path
from ._errors import BadArgumentError
from ._records import Version, VersionRef, parse_version


@dataclass(frozen=True, eq=False)
class Promoted(Version):
    channel: str
    previous: VersionRef | None = field(repr=False)
    """Where the channel pointed before."""
    acks: list[dict[str, Any]] = field(repr=False)


@dataclass(frozen=True)
class Promotion:
    version: VersionRef | None
    """None where the channel was cleared."""
    by: str
    time: str


@dataclass(frozen=True)
class Channel:
    name: str
    version: VersionRef | None
    promotions: list[Promotion] = field(repr=False)
    """The last 32, newest first."""


@dataclass(frozen=True)
class Deleted:
    model: str
    last: VersionRef
    pins: list[str]
    """This node's pins, whose versions stay."""


def _ref(given: dict[str, Any] | None) -> VersionRef | None:
    return parse_version(VersionRef, given) if given else None


def _channel_path(model: str, channel: str) -> str:
    if not isinstance(channel, str) or not channel:
        raise BadArgumentError("The second argument must be the channel's name, as text that is not empty.")
    return model_path(model, f"channels/{percent_encode(channel, safe='', errors='surrogatepass')}")


class ChannelCalls:
    """The part of `Mesh` that steers what nodes serve. A call first waits for the model's `async_publish`."""

    _daemon: Daemon
    _background: Background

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
        text = json.dumps({key: value for key, value in given.items() if value is not None}).encode()
        reply = self._steer("PUT", model, _channel_path(model, channel), Body(len(text), [text]))
        return replace(parse_version(Promoted, reply), previous=_ref(reply["previous"]))

    def clear_channel(self, model: str, channel: str) -> None:
        """Lets the channel's version be reclaimed. Nodes that serve it stay where they are."""
        self._steer("DELETE", model, _channel_path(model, channel))

    def channels(self, model: str) -> dict[str, Channel]:
        """By name."""
        reply = self._daemon.repeating(lambda: self._daemon.call("GET", model_path(model, "channels")))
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
        return Deleted(reply["model"], parse_version(VersionRef, reply["last"]), reply["pins"])

    def _steer(self, method: str, model: str, path: str, body: Body | None = None) -> Any:
        self._background.wait(model)
        return self._daemon.call(method, path, body=body, patience=None)
