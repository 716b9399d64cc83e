"""Publishes and follows PyTorch and NumPy weights through the weightsync daemon on this machine."""

import logging

from ._channels import Channel, Deleted, Promoted, Promotion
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
)
from ._follower import Follower
from ._mesh import Mesh, connect
from ._private import start
from ._records import Contribution, Contributor, Logged, Merge, Policy, Published, Round, Version, VersionRef
from ._subscription import Patch, Pending, Subscription
from ._warnings import WeightSyncWarning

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
