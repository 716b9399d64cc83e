"""One request that carries weights to the daemon."""

import base64
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._control.daemon import Daemon
from .._control.frames import Changes, Layout, Spec, encode
from .._errors import BadArgumentError, BadTensorError, WeightSyncError, quote, warn
from .._patches.runs import SPAN_BYTES
from .._patches.sums import passes_for
from .._tensors.change import Array, Change
from .._tensors.dtypes import width_of
from .._tensors.slot import Slot
from .offer import Head

Slots = Mapping[str, Slot]
Owners = dict[str, tuple[Slot, str]]
"""The untied tensors, each with the dtype that it is sent as."""

_STALE = ("head_moved", "checksum_mismatch", "layout_mismatch", "shape_mismatch", "not_found", "gone")
"""What the daemon may answer to patches that do not lead from where they should."""


@dataclass(frozen=True)
class Upload:
    """It refers to none of the caller's tensors."""

    path: str
    query: Mapping[str, object]
    facts: Mapping[str, object]
    layout: Layout
    patchable: set[str]
    """The tensors that the head has in the dtype and shape that they are sent in."""
    buffers: set[str]

    def post(self, daemon: Daemon, since: str | None, changes: Changes, sums: Callable[[], list[Array]]) -> Any:
        frames = encode(self.layout, self.buffers, self.facts, changes, sums)
        return daemon.call("POST", self.path, {**self.query, "since": since}, frames=frames, patience=None)

    def deliver(self, post: Callable[[str | None], Any], since: str | None, stamp: Callable[[str], object]) -> Any:
        """Patches if it can, and whole tensors if the daemon turns those down. `stamp` hears of a version's id."""
        try:
            reply = post(since if self.patchable else None)
        except WeightSyncError as error:
            if "id" in error.details:
                # The version was made, and what failed is the wait for it.
                stamp(error.details["id"])
            elif since and self.patchable and error.code in _STALE:
                return self.deliver(post, None, stamp)
            raise
        stamp(reply["id"])
        for lost in reply.get("superseded", ()):
            warn(f"This node's earlier version {lost['seq']} lost a fork, and this one does not build on it.")
        return reply


def facts_of(metadata: Mapping[str, str] | None, files: Mapping[str, bytes] | None) -> dict[str, object]:
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str) or key.startswith("weightsync."):
            raise BadArgumentError(f"Metadata {quote(key)} must be text, and its name not start with 'weightsync.'.")
    if not all(isinstance(content, bytes) for content in (files or {}).values()):
        raise BadArgumentError("`files` must map names to bytes. Encode text first.")
    encoded = {name: base64.b64encode(content).decode() for name, content in (files or {}).items()}
    return {"metadata": dict(metadata or {}), **({} if files is None else {"files": encoded})}


def in_order(names: Iterable[str], head: Head | None) -> list[str]:
    """The head's, in which the daemon can work on tensors as they come."""
    places = {name: place for place, name in enumerate(head.layout if head else ())}
    return sorted(names, key=lambda name: places.get(name, len(places)))


def list_tensors(slots: Slots, dtypes: Mapping[str, str], head: Head | None, sharded: bool) -> tuple[Layout, Owners]:
    """Each as `dtypes` says, or else as it is."""
    firsts: dict[Hashable, str] = {}
    layout: Layout = {}
    owners: Owners = {}
    for name in in_order(slots, head):
        slot = slots[name]
        if slot.region and not sharded:
            raise BadTensorError(
                f"Tensor {quote(name)} is a DTensor, but the weights did not seem sharded. "
                "Give a dict that holds it, on every rank."
            )
        dtype = dtypes.get(name, slot.dtype)
        layout[name] = Spec(firsts.setdefault((slot.memory, dtype), name), dtype, slot.shape)
        if layout[name].owner == name:
            owners[name] = (slot, dtype)
    return layout, owners


def whole_changes(owners: Owners) -> Changes:
    """Straight from the tensors, for an upload that keeps no baseline."""
    for name, (slot, dtype) in owners.items():
        size, step = math.prod(slot.shape), (1 if slot.device is None else 8) * SPAN_BYTES // width_of(dtype)
        for start in range(0, size, step):
            stop = min(size, start + step)
            bits = passes_for(slot.device).fetch(slot.read(dtype, start, stop), is_ready=False)
            yield name, Change(dtype, start, stop, bits)
