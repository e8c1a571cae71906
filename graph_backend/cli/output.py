"""Results on stdout; progress, logs and errors on stderr. Stored and typed text stays text."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Sequence

from rich import filesize
from rich.cells import cell_len
from rich.console import Console

from graph_backend._errors import writing_to
from graph_backend._log import logger, plain

_WIDEST = 72
errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: object = "", end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    _print(plain(text).encode(encoding, "backslashreplace").decode(encoding), end)


def _print(text: str, end: str = "\n") -> None:
    """Flushed at once, since an error as Python exits would come without its cause."""
    try:
        with writing_to("the standard output"):
            print(text, end=end, flush=True)
    except OSError:
        # Python would try the text again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def tell(text: object) -> None:
    errors.print(plain(text).replace("\n", " "))


def as_json(value: object) -> None:
    _print(json.dumps(value, indent=2))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, whatever the terminal's width: scripts cut and grep these."""
    lines = [[plain(cell).replace("\n", " ") for cell in row] for row in (headers, *rows)]
    widths = [min(max(map(cell_len, column)), _WIDEST) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (to - cell_len(cell)) for cell, to in zip(line, widths, strict=True))
        say("  ".join(cells).rstrip())


def size(count: int) -> str:
    return filesize.decimal(count)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def moment(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def show_logs() -> None:
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
