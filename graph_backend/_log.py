"""The package's logger."""

import functools
import logging

logger = logging.getLogger("graph_backend")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def tell(message: str) -> None:
    """Logs what the user has asked to see, so that it shows even if logging is not set up."""
    if logger.hasHandlers() and logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    else:
        logger.warning("%s", message)
