"""The calls that steer a model and touch no tensors: members, history, channels, holds, deletion and rounds."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any
from urllib.parse import quote as percent_encode

from .. import _records as records
from .._control.arguments import Selector, followers, milliseconds, select
from .._control.daemon import Daemon, model_path
from .._errors import BadArgumentError, quote, warn
from .._publish.publisher import Publisher
from .._records import (
    Channel,
    Deleted,
    Logged,
    Policy,
    Promoted,
    Promotion,
    Published,
    Round,
    Version,
    VersionRef,
    parse_version,
)
from .command import result_of


def _ref(given: dict[str, Any] | None) -> VersionRef | None:
    return parse_version(VersionRef, given) if given else None


def _named_path(model: str, kind: str, name: str) -> str:
    if not isinstance(name, str) or not name:
        raise BadArgumentError(f"A {kind}'s name is text that is not empty, not {quote(name)}.")
    return model_path(model, f"{kind}s/{percent_encode(name, safe='', errors='surrogatepass')}")


def _waiting(wait: bool, wait_for: int | str | Sequence[str] | None, timeout: float | None, **more: object) -> object:
    given = {"wait": bool(wait), "waitFor": followers(wait_for), "timeout": milliseconds(timeout), **more}
    return {key: value for key, value in given.items() if value is not None}


class OperatorCalls:
    """The part of `Mesh` for operators. A call that changes what nodes serve first waits for `async_publish`."""

    _daemon: Daemon
    _publisher: Publisher

    def invite(self, role: str = "reader", *, expires: float | None = 86400) -> str:
        """A ticket by which others can join, which is a secret. Only the mesh's owner can. None never expires."""
        body = {"role": role, "expires": "never" if expires is None else expires * 1000}
        return str(self._daemon.call("POST", "tickets", body=body)["ticket"])

    def revoke(self, peer_or_ticket: str) -> list[dict[str, Any]]:
        """Takes a peer id, a ticket, or a ticket's id. Of a writer, it says where its work on each model ends."""
        reply = self._daemon.call("POST", "revoke", body={"target": str(peer_or_ticket).strip()}, patience=None)
        return list(reply.get("cutoffs", ()))

    def staleness(self, model: str, version: Selector) -> int | None:
        """How many training versions lead from that one to the head, or None if it was abandoned."""
        query = {"version": select(version), "seq": version.seq if isinstance(version, VersionRef) else None}
        count: int | None = self._daemon.get(model_path(model, "staleness"), query)["staleness"]
        return count

    def rollback(
        self,
        model: str,
        version: Selector,
        *,
        expect: Selector | None = None,
        wait: bool = False,
        wait_for: int | str | Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> Published:
        """Publishes a retained version's weights again. It waits as `publish` does."""
        body = _waiting(wait, wait_for, timeout, version=select(version), expect=select(expect))
        return parse_version(Published, self._steer("POST", model, model_path(model, "rollback"), body))

    def pin(self, model: str, version: Selector, name: str) -> Version:
        """Keeps a version's weights on this node, under a name, until `unpin`."""
        reply = self._steer("PUT", model, _named_path(model, "pin", name), {"version": select(version)})
        return parse_version(Version, reply)

    def unpin(self, model: str, name: str) -> None:
        self._steer("DELETE", model, _named_path(model, "pin", name))

    def export(
        self,
        model: str,
        path: str | os.PathLike[str],
        *,
        at: Selector | None = None,
        max_shard_size: int | str | None = None,
    ) -> Version:
        """Writes the live version, or the retained one `at`, to a file or a folder, by running `weightsync export`."""
        self._publisher.background.wait(model)
        # The command does not wait for a daemon that is starting.
        self.channels(model)
        given = {"dir": self._daemon.folder, "at": select(at), "max-shard-size": max_shard_size}
        flags = [f"--{flag}={value}" for flag, value in given.items() if value is not None]
        reply = result_of("export", "--json", *flags, "--", model, os.path.expanduser(path))
        for note in reply["notes"]:
            warn(note)
        return parse_version(Version, reply)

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
        body = _waiting(wait, wait_for, timeout, at=select(at))
        return parse_version(Promoted, self._steer("PUT", model, _named_path(model, "channel", channel), body))

    def clear_channel(self, model: str, channel: str) -> None:
        """Lets the channel's version be reclaimed. Nodes that serve it stay where they are."""
        self._steer("DELETE", model, _named_path(model, "channel", channel))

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
