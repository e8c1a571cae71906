"""A text file as people save it."""

import re

from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.settings import parsing as parse

_OTHER_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030"]


def read(name: str, given: object, limit: int) -> str:
    """Its text, with plain line ends. `name` says what the file is for."""
    path = parse.path(name, given)
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SettingError(f"cannot read {name} {path}: {error.strerror}") from error
    if len(data) > limit:
        raise SettingError(f"{name} {path} is over the limit of {limit >> 20} MiB; split it")
    # Valid UTF-8 is never put to a guess: the library takes some of it for GB18030.
    text = data.decode("utf-8-sig", errors="surrogateescape")
    if not_utf8 := re.search("[\0\udc80-\udcff]", text):
        text = _guessed(data, f"{name} {path}", line=text.count("\n", 0, not_utf8.start()) + 1)
    return re.sub(r"\r+\n|\r", "\n", text)


def _guessed(data: bytes, file: str, line: int) -> str:
    import charset_normalizer  # it takes a while to import, and few files need it

    match = charset_normalizer.from_bytes(data, cp_isolation=_OTHER_ENCODINGS).best()
    text = str(match or "")
    # Any bytes can pass for UTF-16, but the wrong ones then hold no line end.
    if match is None or "\0" in text or not (match.bom or re.search("[\r\n]", text)):
        raise SettingError(
            f"line {line} of {file} is not UTF-8, and the file is not clearly UTF-16, UTF-32 or "
            "GB18030; save it as UTF-8"
        )
    if not match.bom:
        warn_once(f"reading {file} as {match.encoding}; save it as UTF-8 to be sure of that")
    return text
