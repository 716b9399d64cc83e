"""Weights as the daemon sends them: safetensors, with the control API's own metadata."""

import json
import math
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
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


@dataclass(frozen=True)
class Entry:
    form: str
    """`whole`, `indices` or `values`."""
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True)
class Header:
    version: Version
    complete: bool
    entries: list[Entry]
    owners: dict[str, str]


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


def read_array(response: HTTPResponse, dtype: str, count: int) -> Array:
    width = bits_of(dtype) // 8
    return _read(response, count * width).view(f"<i{width}")


def read_header(response: HTTPResponse, route: str) -> Header:
    header = json.loads(_read(response, int.from_bytes(_read(response, 8).tobytes(), "little")).tobytes())
    metadata = header.pop("__metadata__")
    entries = []
    for key, entry in header.items():
        form, _, name = key.partition(":") if route == "changes" else ("whole", "", key)
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if bits_of(dtype) < 8:
            dtype, shape = "U8", [end - start]
        entries.append(Entry(form, name, dtype, tuple(shape), start, end))
    owners = {entry.name: entry.name for entry in entries} | json.loads(metadata.get("weightsync.tied", "{}"))
    if route == "weights" and "weightsync.order" in metadata:
        owners = {name: owners[name] for name in json.loads(metadata["weightsync.order"])}
    version = parse_version(Version, json.loads(metadata["weightsync.version"]))
    return Header(version, metadata["weightsync.complete"] == "true", entries, owners)


def _read_changes(response: HTTPResponse, header: Header, scratch: Scratch | None) -> dict[str, Change]:
    """Those of a whole model get memory of their own, which the caller may keep."""
    ordered = sorted(header.entries, key=lambda entry: (entry.start, entry.end))
    data = _fill(response, scratch.take(ordered[-1].end)) if scratch and ordered and not header.complete else None
    arrays = {}
    for entry in ordered:
        start, end, width = entry.start, entry.end, bits_of(entry.dtype) // 8
        bytes_ = _read(response, end - start) if data is None else data[start:end]
        aligned = bytes_ if data is None or start % width == 0 else bytes_.copy()
        arrays[entry.form, entry.name] = aligned.view(f"<i{width}").reshape(entry.shape)
    return {
        entry.name: Change(
            entry.dtype,
            arrays[entry.form, entry.name],
            arrays["indices", entry.name].view("<u4") if entry.form == "values" else None,
        )
        for entry in header.entries
        if entry.form in ("whole", "values")
    }


def open_download(
    daemon: Daemon, model: str, route: str, query: Mapping[str, object]
) -> AbstractContextManager[HTTPResponse]:
    return daemon.request("GET", model_path(model, route), query, patience=_DOWNLOAD_PATIENCE)


def download(daemon: Daemon, model: str, route: str, scratch: Scratch | None = None, **query: object) -> Update:
    """`route` is `weights` or `changes`. Returns only once the whole body is here."""
    with open_download(daemon, model, route, query) as response:
        header = read_header(response, route)
        return Update(header.version, header.complete, _read_changes(response, header, scratch), header.owners)


def stream_tensors(daemon: Daemon, model: str, at: str | int) -> Generator[tuple[str, Change], None, None]:
    """All of a version's main weights, under each of their tied names. It keeps none of them."""
    with open_download(daemon, model, "weights", {"at": at}) as response:
        header = read_header(response, "weights")
        names: dict[str, list[str]] = {}
        for name, owner in header.owners.items():
            names.setdefault(owner, []).append(name)
        for entry in sorted(header.entries, key=lambda entry: (entry.start, entry.end)):
            bits = read_array(response, entry.dtype, math.prod(entry.shape)).reshape(entry.shape)
            for name in names[entry.name]:
                yield name, Change(entry.dtype, bits)


def download_file(daemon: Daemon, model: str, name: str, at: str | None = None) -> bytes:
    with open_download(daemon, model, "file", {"name": name, "at": at}) as response:
        return response.read()
