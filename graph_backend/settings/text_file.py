"""Reads the text files that users write: config files and prompts files."""

import re

from graph_backend._errors import SettingError
from graph_backend.settings import parsing as parse

# A byte that is not UTF-8, or a NUL, which is all that gives away English text in UTF-16.
_NOT_TEXT = re.compile("[\udc80-\udcff\0]")


def read(name: str, given: object, limit: int) -> str:
    """Returns a UTF-8 file's text with plain line ends. `name` is what errors call the file."""
    path = parse.path(name, given)
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SettingError(f"cannot read {name} {path}: {error.strerror}") from error
    if len(data) > limit:
        raise SettingError(f"{name} {path} is over the limit of {limit >> 20} MiB; split it")
    text = re.sub(r"\r+\n|\r", "\n", data.decode("utf-8-sig", errors="surrogateescape"))
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise SettingError(f"line {line} of {name} {path} is not UTF-8; save the file as UTF-8")
    return text
