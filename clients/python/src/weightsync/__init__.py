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
    NotInMemoryError,
    NotServingError,
    RankLostError,
    StaleBaseError,
    StoppedError,
    WaitTimeoutError,
    WeightSyncError,
    WeightSyncWarning,
)
from ._follow.follower import Follower
from ._follow.subscription import Patch, Pending, Subscription
from ._mesh.mesh import Mesh, connect
from ._mesh.private import start
from ._records import (
    Channel,
    Contribution,
    Contributor,
    Deleted,
    Logged,
    Merge,
    Policy,
    Promoted,
    Promotion,
    Published,
    Round,
    Version,
    VersionRef,
)

__all__ = [
    "BadArgumentError",
    "BadTensorError",
    "Channel",
    "Contribution",
    "Contributor",
    "Deleted",
    "Follower",
    "ForbiddenError",
    "HeadMovedError",
    "LayoutMismatchError",
    "Logged",
    "Merge",
    "Mesh",
    "NoDaemonError",
    "NonFiniteError",
    "NotFoundError",
    "NotInMemoryError",
    "NotServingError",
    "Patch",
    "Pending",
    "Policy",
    "Promoted",
    "Promotion",
    "Published",
    "RankLostError",
    "Round",
    "StaleBaseError",
    "StoppedError",
    "Subscription",
    "Version",
    "VersionRef",
    "WaitTimeoutError",
    "WeightSyncError",
    "WeightSyncWarning",
    "connect",
    "start",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
