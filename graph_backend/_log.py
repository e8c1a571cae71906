"""The package's logger."""

import contextlib
import functools
import logging
import os
import re
import threading

logger = logging.getLogger("graph_backend")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def warn_once(message: str) -> None:
    if _unsaid(message).acquire(blocking=False):  # threads may meet the same fault together
        logger.warning("%s", message)


@functools.cache
def _unsaid(message: str) -> threading.Lock:
    return threading.Lock()


def tell(message: str) -> None:
    """Logs what the user has asked to see, so that it shows even if logging is not set up."""
    if logger.hasHandlers() and logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    else:
        logger.warning("%s", message)


def plain(text: object) -> str:
    """Returns text with escapes in place of the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def to_stderr(prefix: str = "") -> None:
    """Makes each message one line on stderr, as a command shows it."""
    logger.handlers = [_Lines(prefix)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _Lines(logging.Handler):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " * (record.levelno >= logging.WARNING)
        line = plain(self._prefix + level + record.getMessage()).replace("\n", " ")
        with contextlib.suppress(OSError):  # in one write, so that ranks do not mix their lines
            os.write(2, f"{line}\n".encode())
