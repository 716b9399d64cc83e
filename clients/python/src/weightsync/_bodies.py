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


class Scratch:
    """Memory for one update after another, since new memory is slow to touch. It is kept while they use half of it."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def take(self, length: int) -> Array:
        if not length <= len(self._memory) <= 2 * length:
            # The old memory goes first.
            self._memory = np.empty(0, np.uint8)
            self._memory = np.empty(length + length // 8, np.uint8)
        return self._memory[:length]


def _fill(response: HTTPResponse, buffer: Array) -> Array:
    rest = buffer.data
    while len(rest):
        count = response.readinto(rest)
        if not count:
            raise IncompleteRead(b"", len(rest))
        rest = rest[count:]
    return buffer


def _read(response: HTTPResponse, length: int) -> Array:
    return _fill(response, np.empty(length, np.uint8))


def _read_entries(response: HTTPResponse, scratch: Scratch | None) -> tuple[dict[str, str], dict[str, Change]]:
    """Those of a whole model get memory of their own, which the caller may keep."""
    header = json.loads(_read(response, int.from_bytes(_read(response, 8).tobytes(), "little")).tobytes())
    metadata = header.pop("__metadata__")
    ordered = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    data = None
    if scratch and ordered and metadata["weightsync.complete"] != "true":
        data = _fill(response, scratch.take(ordered[-1][1]["data_offsets"][1]))
    entries = {}
    for name, entry in ordered:
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if bits_of(dtype) < 8:
            dtype, shape = "U8", [end - start]
        width = bits_of(dtype) // 8
        bytes_ = _read(response, end - start) if data is None else data[start:end]
        aligned = bytes_ if data is None or start % width == 0 else bytes_.copy()
        entries[name] = Change(dtype, aligned.view(f"<i{width}").reshape(shape))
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


def download(daemon: Daemon, model: str, route: str, scratch: Scratch | None = None, **query: object) -> Update:
    """`route` is `weights` or `changes`. Returns only once the whole body is here."""
    with daemon.request("GET", model_path(model, route), query, patience=_DOWNLOAD_PATIENCE) as response:
        metadata, entries = _read_entries(response, scratch)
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
