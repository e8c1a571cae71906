"""Whether an engine's failure came from the files that were restored for it.

Most of a start runs below restored code, so only the innermost frame counts as evidence.
"""

import ast
import contextlib
import io
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from graph_backend._errors import CacheError, summary
from graph_backend.cache.key import digest, digest_json
from graph_backend.cache.kinds.folder import FolderFile
from graph_backend.cache.record import ReadBlob

_MAX_SOURCE_BYTES = 16 * 2**20
_CRASHED_AT = re.compile(r'^(?:Current thread|Stack).*\n  File "(.*)", line (\d+) in (.*)$', re.M)


@dataclass(frozen=True)
class Failure:
    """An error or a crash, and the line of Python at which it arose."""

    reason: str
    file: str = ""
    line: int = 0
    function: str = ""
    values: tuple[object, ...] = ()  # the function's local variables

    @classmethod
    def of_error(cls, error: BaseException) -> "Failure":
        """Goes by the first error in its chain, since torch and vLLM wrap what they catch."""
        frames: list[tuple[FrameType, int]] = []
        for each in chain(error):
            frames = list(traceback.walk_tb(each.__traceback__)) or frames
        if not frames:
            return cls(summary(error))
        frame, line = frames[-1]
        code, values = frame.f_code, tuple(frame.f_locals.values())
        return cls(summary(error), code.co_filename, line, code.co_name, values)

    @classmethod
    def of_crash(cls, log: str) -> "Failure":
        """From what `faulthandler` has written."""
        reason = "an earlier start: " + log.partition("\n")[0]
        found = _CRASHED_AT.search(log)
        return cls(reason, found[1], int(found[2]), found[3]) if found else cls(reason)

    @property
    def id(self) -> str:
        """The same for a failure that recurs, whatever the addresses and counts in its text."""
        return digest_json([re.sub(r"\w*\d\w*", "", self.reason), self.line, self.function])

    def ran(self, files: Mapping[str, FolderFile], read: ReadBlob) -> bool:
        """Whether it arose in one of these files. npugraph_ex runs their text, with no name."""
        for name, file in files.items():
            is_named = self.file in ("<string>", name) or self.file.endswith(f"/{name}")
            if is_named and file.size <= _MAX_SOURCE_BYTES:
                with contextlib.suppress(OSError, CacheError):
                    if self._is_in(b"".join(read(file))):
                        return True
        return False

    def read(self, files: Mapping[str, FolderFile], folder: Path) -> bool:
        """Whether it arose in a function that held one of these files, by path or by content."""
        paths = {f"{folder}/{name}" for name in files}
        contents = {file.digest for file in files.values() if file.size}
        for value in self.values:
            if isinstance(value, io.IOBase | Path):
                value = str(value if isinstance(value, Path) else getattr(value, "name", ""))
            if isinstance(value, str) and value in paths:
                return True
            if isinstance(value, str | bytes) and digest(_as_bytes(value)) in contents:
                return True
        return False

    def _is_in(self, source: bytes) -> bool:
        if os.fsencode(f"def {self.function}(") not in source:
            return False
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError, RecursionError):
            return False
        return any(
            node.name == self.function and node.lineno <= self.line <= (node.end_lineno or 0)
            for node in nodes
            if isinstance(node, ast.FunctionDef)
        )


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and then each one that caused it."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode(errors="replace") if isinstance(value, str) else value
