"""Weights as the daemon sends them: safetensors, with the control API's own metadata."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPResponse, IncompleteRead
from typing import Any

import numpy as np

from ._daemon import Daemon, model_path
from ._records import Version, VersionRef, parse_version
from ._slot import Array, Change, bits_of

_DOWNLOAD_PATIENCE = 600.0
"""The daemon may have to rebuild an old version before it sends the first byte."""


@dataclass(frozen=True)
class Update:
    version: Version
    complete: bool
    """Whether `changes` has every untied tensor, whole."""
    changes: dict[str, Change]
    owners: dict[str, str]
    """Every name in the body, and the one under which its values are."""
    since: VersionRef | None = None

    def tensors(self, make: Callable[[Change], Any]) -> dict[str, Any]:
        """Of an update whose changes are whole. Tied names get the same object."""
        made = {name: make(change) for name, change in self.changes.items()}
        return {name: made[owner] for name, owner in self.owners.items()}


def _read(response: HTTPResponse, length: int) -> Array:
    """Into memory of its own, because the body's tensors are not aligned."""
    buffer = np.empty(length, np.uint8)
    rest = buffer.data
    while len(rest):
        count = response.readinto(rest)
        if not count:
            raise IncompleteRead(b"", len(rest))
        rest = rest[count:]
    return buffer


def _read_entries(response: HTTPResponse) -> tuple[dict[str, str], dict[str, Change]]:
    header = json.loads(_read(response, int.from_bytes(_read(response, 8).tobytes(), "little")).tobytes())
    metadata = header.pop("__metadata__")
    entries = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if bits_of(dtype) < 8:
            dtype, shape = "U8", [end - start]
        entries[name] = Change(dtype, _read(response, end - start).view(f"<i{bits_of(dtype) // 8}").reshape(shape))
    return metadata, {name: entries[name] for name in header}


def _join_sparse(entries: dict[str, Change]) -> dict[str, Change]:
    changes = {}
    for key, entry in entries.items():
        form, _, name = key.partition(":")
        if form == "whole":
            changes[name] = entry
        elif form == "values":
            changes[name] = Change(entry.dtype, entry.bits, entries[f"indices:{name}"].bits.view("<u4"))
    return changes


def download(daemon: Daemon, model: str, route: str, **query: object) -> Update:
    """`route` is `weights` or `changes`. Returns only once the whole body is here."""
    with daemon.request("GET", model_path(model, route), query, patience=_DOWNLOAD_PATIENCE) as response:
        metadata, entries = _read_entries(response)
    changes = _join_sparse(entries) if route == "changes" else entries
    owners = {name: name for name in changes} | json.loads(metadata.get("weightsync.tied", "{}"))
    if route == "weights" and "weightsync.order" in metadata:
        owners = {name: owners[name] for name in json.loads(metadata["weightsync.order"])}
    version = parse_version(Version, json.loads(metadata["weightsync.version"]))
    return Update(version, metadata["weightsync.complete"] == "true", changes, owners)


def download_file(daemon: Daemon, model: str, name: str, at: str | None = None) -> bytes:
    query = {"name": name, "at": at}
    with daemon.request("GET", model_path(model, "file"), query, patience=_DOWNLOAD_PATIENCE) as response:
        return response.read()
