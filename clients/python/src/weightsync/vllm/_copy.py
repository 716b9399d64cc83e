"""A version's tensors in host memory, which follow the daemon by patches while the engine serves."""

import math
import mmap
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from .._control.download import Download
from .._control.frames import Layout
from .._errors import BadArgumentError, error_of, listed, quote
from .._patches.sums import source_of, sums_of
from .._tensors.change import Array, Change, merged
from .._tensors.dtypes import width_of
from .._tensors.numpy import NumpySlot, write_bits


class HostCopy:
    """The workers of a tensor-parallel group map the same memory. Each writes and sums its share of the tensors."""

    def __init__(self, group: Any) -> None:
        """The group's workers call it together."""
        self.version: str | None = None
        """The id of what this worker's share holds."""
        self.layout: Layout = {}
        self.shared: dict[str, Array] = {}
        self._share = slice(group.rank_in_group, None, group.world_size)
        name = f"weightsync-{uuid.uuid4().hex}"
        own = os.memfd_create(name)
        self._path, self._name = group.broadcast_object((f"/proc/{os.getpid()}/fd/{own}", name))

    def arrays(self, access: int = mmap.ACCESS_COPY) -> dict[str, Array]:
        """The bits of each untied tensor. By default, what is written to them stays in them."""
        specs = {name: spec for name, spec in self.layout.items() if spec.owner == name}
        sizes = [math.prod(shape) * width_of(dtype) for _, dtype, shape in specs.values()]
        starts = list(accumulate((size + -size % 64 for size in sizes), initial=0))
        with open(self._own_path(), "r+b") as file:
            file.truncate(starts[-1])
            memory = mmap.mmap(file.fileno(), starts[-1], access=access)
        return {
            name: np.frombuffer(memory, f"<i{width_of(dtype)}", math.prod(shape), start).reshape(shape)
            for (name, (_, dtype, shape)), start in zip(specs.items(), starts)
        }

    def take(self, download: Download, visit: Callable[[str, Change | None], None]) -> None:
        """Visits each tensor that changes: with its patch, or with None if any of it comes whole."""
        self.version = None
        if download.layout != self.layout or not self.shared:
            self.layout, self.shared = download.layout, {}
            self.shared = self.arrays(mmap.ACCESS_WRITE)
        own = {name: NumpySlot(name, bits) for name, bits in list(self.shared.items())[self._share]}
        for name, changes in groupby(download.changes(), itemgetter(0)):
            patches, is_sparse = [], True
            for _, change in changes:
                if name in own:
                    write_bits(self.shared[name], change, change.bits)
                if is_sparse := is_sparse and change.indices is not None:
                    patches.append(change)
            visit(name, merged(patches, 0, self.shared[name].size) if is_sparse else None)
        sums = sums_of([source_of(name, slot, slot.dtype) for name, slot in own.items()])
        if wrong := [name for name in own if not np.array_equal(sums[name], download.sums[name])]:
            message = f"What was staged of {listed(map(quote, wrong))} is not version {download.version.seq}."
            raise error_of("checksum_mismatch", f"{message} It will be fetched whole.", True)
        self.version = download.version.id

    def _own_path(self) -> str:
        """On another machine, or in another container, the path would be a stranger's file."""
        with suppress(OSError):
            if self._name in os.readlink(self._path):
                return str(self._path)
        raise BadArgumentError("vLLM's workers cannot share memory. Run them in one container, or use --engine vllm.")
