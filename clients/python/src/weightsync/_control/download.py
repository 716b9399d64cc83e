"""What the daemon sends of a version: a stream of patches, whole tensors, or a file."""

import io
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from http.client import HTTPResponse, IncompleteRead
from typing import Any

import numpy as np

from .._patches.sums import Sums, block_count
from .._records import Version, parse_version
from .._tensors.change import Array, Change
from .._tensors.dtypes import bits_of, width_of
from .daemon import Daemon, model_path
from .frames import END, HEADER, PATCH, Spec, layout_of

_PATIENCE = 600.0
"""The daemon may have to rebuild an old version before it sends the first byte."""
_SLAB_BYTES = 16 << 20


class Scratch:
    """Memory for one update after another, since new memory is slow to touch. It keeps what the last one used."""

    def __init__(self) -> None:
        self._used: list[Array] = []
        self.renew()

    def renew(self) -> None:
        """What it has given out may then be overwritten."""
        self._free, self._used, self._rest = self._used, [], np.empty(0, np.uint8)

    def take(self, length: int) -> Array:
        if length > _SLAB_BYTES:
            return np.empty(length, np.uint8)
        if length > len(self._rest):
            self._rest = self._free.pop() if self._free else np.empty(_SLAB_BYTES, np.uint8)
            self._used.append(self._rest)
        taken, self._rest = self._rest[:length], self._rest[length:]
        return taken


def _fill(stream: Any, buffer: Array) -> Array:
    rest = buffer.data
    while len(rest):
        count = stream.readinto(rest)
        if not count:
            raise IncompleteRead(b"", len(rest))
        rest = rest[count:]
    return buffer


def _read(stream: Any, length: int) -> Array:
    return _fill(stream, np.empty(length, np.uint8))


def _in_bytes(spec: Spec) -> Spec:
    """Floats that are narrower than a byte arrive as their bytes."""
    bits = bits_of(spec.dtype)
    return spec if bits >= 8 else Spec(spec.owner, "U8", (-(-math.prod(spec.shape) * bits // 8),))


class Download:
    """A stream of patches, of which only the first frame has been read."""

    sums: Sums
    """Of the untied tensors, once `changes` has ended."""

    def __init__(self, response: HTTPResponse) -> None:
        self._stream = io.BufferedReader(response, 1 << 14)
        length = HEADER.unpack(_read(self._stream, HEADER.size).data)[3]
        facts = json.loads(_read(self._stream, length + -length % 8)[:length].tobytes())
        self.version = parse_version(Version, facts["version"])
        self.files_id: str = facts["filesId"]
        """It stays the same for as long as the companion files do."""
        self.is_complete: bool = facts["complete"]
        """Whether every untied tensor comes whole."""
        self.layout = {name: _in_bytes(spec) for name, spec in layout_of(facts["tensors"]).items()}

    def changes(self, scratch: Scratch | None = None) -> Iterator[tuple[str, Change]]:
        """In order, by the names of untied tensors."""
        specs = list(self.layout.values())
        while True:
            kind, number, offset, length, count = HEADER.unpack(_read(self._stream, HEADER.size).data)
            if kind == END:
                break
            name, dtype, _ = specs[number]
            width = width_of(dtype)
            first, size = (4 * (count + count % 2), count * width) if kind == PATCH else (0, length)
            total = first + size + -size % 8
            data = _fill(self._stream, scratch.take(total)) if scratch else _read(self._stream, total)
            indices = data[: 4 * count].view("<u4") if kind == PATCH else None
            bits = data[first : first + size].view(f"<i{width}")
            yield name, Change(dtype, offset // width, (offset + length) // width, bits, indices)
        sums, self.sums = _read(self._stream, 8 * count).view("<i8"), {}
        for name, (owner, dtype, shape) in self.layout.items():
            if owner == name:
                count = block_count(dtype, shape)
                self.sums[name], sums = sums[:count], sums[count:]


def _open(daemon: Daemon, model: str, route: str, query: dict[str, object]) -> AbstractContextManager[HTTPResponse]:
    return daemon.request("GET", model_path(model, route), query, patience=_PATIENCE)


@contextmanager
def download_patches(daemon: Daemon, model: str, **query: object) -> Iterator[Download]:
    with _open(daemon, model, "patches", query) as response:
        yield Download(response)


class Tensors:
    """Whole tensors, as safetensors, of which only the header has been read."""

    def __init__(self, response: HTTPResponse) -> None:
        self._response = response
        self._entries = json.loads(_read(response, int(_read(response, 8).view("<u8")[0])).tobytes())
        facts = self._entries.pop("__metadata__")
        self.version = parse_version(Version, json.loads(facts["weightsync.version"]))
        self.is_complete: bool = facts["weightsync.complete"] == "true"
        owners = {name: name for name in self._entries} | json.loads(facts.get("weightsync.tied", "{}"))
        order = json.loads(facts["weightsync.order"]) if "weightsync.order" in facts else owners
        self.owners: dict[str, str] = {name: owners[name] for name in order}

    def __iter__(self) -> Iterator[tuple[str, str, Array]]:
        """The name, dtype and bits of each untied tensor. It keeps none of them."""
        for name, entry in sorted(self._entries.items(), key=lambda each: each[1]["data_offsets"]):
            _, dtype, shape = _in_bytes(Spec(name, entry["dtype"], entry["shape"]))
            width = width_of(dtype)
            yield name, dtype, _read(self._response, math.prod(shape) * width).view(f"<i{width}").reshape(shape)


@contextmanager
def download_tensors(daemon: Daemon, model: str, **query: object) -> Iterator[Tensors]:
    with _open(daemon, model, "weights", query) as response:
        yield Tensors(response)


def download_files(daemon: Daemon, model: str, names: Iterable[str], at: str) -> dict[str, bytes]:
    files = {}
    for name in names:
        with _open(daemon, model, "file", {"name": name, "at": at}) as response:
            files[name] = response.read()
    return files
