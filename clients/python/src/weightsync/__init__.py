"""Publishes and follows PyTorch and NumPy weights through the weightsync daemon on this machine."""

import logging

from ._errors import (
    BadArgumentError,
    BadTensorError,
    ForbiddenError,
    HeadMovedError,
    LayoutMismatchError,
    NoDaemonError,
    NonFiniteError,
    NotFoundError,
    RankLostError,
    StaleBaseError,
    StoppedError,
    WaitTimeoutError,
    WeightSyncError,
)
from ._follower import Follower
from ._mesh import Mesh, connect
from ._records import Contribution, Published, Version, VersionRef
from ._warnings import WeightSyncWarning

__all__ = [
    "BadArgumentError",
    "BadTensorError",
    "Contribution",
    "Follower",
    "ForbiddenError",
    "HeadMovedError",
    "LayoutMismatchError",
    "Mesh",
    "NoDaemonError",
    "NonFiniteError",
    "NotFoundError",
    "Published",
    "RankLostError",
    "StaleBaseError",
    "StoppedError",
    "Version",
    "VersionRef",
    "WaitTimeoutError",
    "WeightSyncError",
    "WeightSyncWarning",
    "connect",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
