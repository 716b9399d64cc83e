import logging
import warnings

log = logging.getLogger("weightsync")


class WeightSyncWarning(UserWarning):
    """The call went on, but may not do what was meant."""


def warn(message: str) -> None:
    log.warning("%s", message)
    warnings.warn(message, WeightSyncWarning, stacklevel=2)
