"""The package's logger."""

import functools
import logging

logger = logging.getLogger("graph_backend")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def tell(message: str) -> None:
    """For what the user has asked to see, whether or not the program has set up logging."""
    if logger.hasHandlers() and logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    else:
        logger.warning("%s", message)
