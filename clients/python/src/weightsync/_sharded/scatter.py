"""The leader's part in a download: it reads the daemon's reply a window at a time, and gives each rank its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse

import numpy as np

from .._bodies import Entry, Header, download_file, open_download, read_array, read_header
from .._daemon import Daemon
from .._region import Region, index_dtype, row_windows
from .._slot import Array
from .._target import Spec
from .ranks import Crew
from .receiver import Delivery, Receiver
from .shards import WINDOW_BYTES, as_args, holders_of

Holders = dict[str, dict[Region, list[int]]]


class _Outbox:
    def __init__(self, deliver: Callable[[dict[int, list[Delivery]]], object]) -> None:
        self._deliver = deliver
        self._waiting: dict[int, list[Delivery]] = {}
        self._bytes = 0

    def add(self, ranks: list[int], delivery: Delivery) -> None:
        for rank in ranks:
            self._waiting.setdefault(rank, []).append(delivery)
        self._bytes += sum(each.nbytes for each in (delivery.values, delivery.indices) if each is not None)

    def flush(self, at_least: int = 0) -> None:
        if self._bytes >= at_least:
            self._deliver(self._waiting)
            self._waiting, self._bytes = {}, 0


@dataclass(frozen=True)
class Download:
    header: Header
    _response: HTTPResponse
    _daemon: Daemon

    def scatter(self, crew: Crew, receiver: Receiver) -> Holders:
        """Afterwards every rank has staged its part, and none has written."""
        header, version = self.header, self.header.version
        entries = {entry.name: entry for entry in header.entries}
        layout = None
        if header.complete:
            layout = {
                name: Spec(each, entries[each].dtype, entries[each].shape) for name, each in header.owners.items()
            }
        configs = [name for name in version.files if name.endswith("adapter_config.json")]
        files = {name: download_file(self._daemon, version.model, name, version.id) for name in configs}
        holders = holders_of(crew.ask(receiver.fit, version, layout, files))
        outbox = _Outbox(lambda deliveries: crew.ask_some(receiver.take, as_args(deliveries)))
        masks: dict[str, dict[Region, Array]] = {}
        early: dict[str, tuple[str, Array]] = {}
        for entry in sorted(header.entries, key=lambda entry: entry.start):
            regions = holders.get(entry.name, {})
            if entry.form == "whole":
                self._scatter_whole(entry, regions, outbox)
                continue
            # A tensor's indices and its values may lie far apart. In between, a bit for each says whose it is.
            array = read_array(self._response, entry.dtype, entry.shape[0])
            if entry.form == "values":
                early[entry.name] = (entry.dtype, array)
            else:
                masks[entry.name] = _scatter_indices(entry, array.view("<u4"), regions, outbox)
            if entry.name in masks and entry.name in early:
                dtype, values = early.pop(entry.name)
                for region, mask in masks.pop(entry.name).items():
                    mine = values[np.unpackbits(mask, count=len(values)).view(bool)]
                    outbox.add(regions[region], Delivery(entry.name, region, dtype, values=mine))
            outbox.flush(WINDOW_BYTES)
        outbox.flush()
        crew.ask(receiver.stage)
        return holders

    def _scatter_whole(self, entry: Entry, regions: dict[Region, list[int]], outbox: _Outbox) -> None:
        whole = Region.whole(entry.shape)
        for low, high in row_windows(entry.shape, -(-(entry.end - entry.start) // WINDOW_BYTES)):
            values = read_array(self._response, entry.dtype, whole.rows(low, high)[0].size)
            for region, ranks in regions.items():
                part, span = region.rows(low, high)
                if part.size:
                    outbox.add(ranks, Delivery(entry.name, region, entry.dtype, span, part.take(values)))
            outbox.flush(WINDOW_BYTES)


def _scatter_indices(
    entry: Entry, indices: Array, regions: dict[Region, list[int]], outbox: _Outbox
) -> dict[Region, Array]:
    masks = {}
    for region, ranks in regions.items():
        mine, local = region.to_local(indices)
        if len(local):
            masks[region] = np.packbits(mine)
            outbox.add(ranks, Delivery(entry.name, region, entry.dtype, indices=local.astype(index_dtype(region.size))))
    return masks


@contextmanager
def downloading(daemon: Daemon, model: str, route: str, **query: object) -> Iterator[Download]:
    with open_download(daemon, model, route, query) as response:
        yield Download(read_header(response, route), response, daemon)
