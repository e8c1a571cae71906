"""The package's logger."""

import functools
import logging

logger = logging.getLogger("graph_backend")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
