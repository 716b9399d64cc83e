"""Weights on their way to the daemon: safetensors, with the control API's own metadata."""

import base64
import json
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from ._daemon import Body, Daemon
from ._errors import BadArgumentError, quote
from ._ring import Rings
from ._slot import Array, Slot, bits_of

_LEAST_FOR_RING = 1 << 20


@dataclass(frozen=True)
class Upload:
    path: str
    query: Mapping[str, object]
    header: bytes
    size: int
    """Of the tensors, whose bytes `chunks` gives once."""
    chunks: Iterable[Array]
    owners: Mapping[str, tuple[Slot, str]] = field(default_factory=dict)
    """What `chunks` reads, and as which dtype."""
    tied: Mapping[str, str] = field(default_factory=dict)
    is_exact: bool = True
    """False if `chunks` has one of the daemon's other forms, whose size is not known in advance."""

    def send(self, daemon: Daemon, rings: Rings) -> Any:
        """Returns the daemon's reply."""
        with rings.lend() if self.size >= _LEAST_FOR_RING or not self.is_exact else nullcontext() as ring:
            if ring:
                body = Body(None, chain([self.header], ring.carry(self.chunks)), {"Weightsync-Ring": ring.name})
            else:
                length = len(self.header) + self.size if self.is_exact else None
                body = Body(length, chain([self.header], (each.data for each in self.chunks)))
            return daemon.call("POST", self.path, self.query, body=body, patience=None)


def _metadata(metadata: Mapping[str, str], files: Mapping[str, bytes] | None) -> dict[str, str]:
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str) or key.startswith("weightsync."):
            raise BadArgumentError(
                f"Metadata {quote(key)} must be text, under a name that does not start with 'weightsync.'."
            )
    if files is None:
        return dict(metadata)
    if not all(isinstance(content, bytes) for content in files.values()):
        raise BadArgumentError("`files` must map names to bytes. Encode text first.")
    encoded = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return {**metadata, "weightsync.files": json.dumps(encoded)}


def upload_of(
    path: str,
    query: Mapping[str, object],
    slots: Mapping[str, Slot],
    dtypes: Mapping[str, str],
    metadata: Mapping[str, str] | None = None,
    files: Mapping[str, bytes] | None = None,
) -> Upload:
    """Reads the tensors a chunk at a time as they are sent, each as `dtypes` says or else as it is."""
    facts = _metadata(metadata or {}, files)
    owners: dict[Hashable, str] = {}
    tied: dict[str, str] = {}
    entries: dict[str, Any] = {}
    end = 0
    for name, slot in slots.items():
        dtype = dtypes.get(name, slot.dtype)
        owner = owners.setdefault((slot.memory, dtype), name)
        if owner != name:
            tied[name] = owner
            continue
        start, end = end, end + math.prod(slot.shape) * bits_of(dtype) // 8
        entries[name] = {"dtype": dtype, "shape": slot.shape, "data_offsets": [start, end]}
    if tied:
        facts |= {"weightsync.tied": json.dumps(tied), "weightsync.order": json.dumps(list(slots))}
    header = json.dumps({"__metadata__": facts, **entries}).encode()

    def chunks() -> Iterator[Array]:
        for name, entry in entries.items():
            for chunk in slots[name].chunks(entry["dtype"]):
                yield chunk.view(np.uint8)

    sources = {name: (slots[name], entry["dtype"]) for name, entry in entries.items()}
    return Upload(path, query, len(header).to_bytes(8, "little") + header, end, chunks(), sources, tied)
