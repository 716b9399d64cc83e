"""Counts the bytes of weights that really pass between this process and its daemons."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from weightsync._control import download
from weightsync._publish import upload


@contextmanager
def counted():
    """Gives the size of each upload, as far as it was sent, and the total of the downloads."""
    traffic, encode, fill = SimpleNamespace(uploads=[], downloaded=0), upload.encode, download._fill

    def encoding(*args):
        traffic.uploads.append(0)
        for part in encode(*args):
            traffic.uploads[-1] += len(part)
            yield part

    def filling(stream, buffer):
        traffic.downloaded += len(buffer)
        return fill(stream, buffer)

    with patch.object(upload, "encode", encoding), patch.object(download, "_fill", filling):
        yield traffic
