"""The envelope of every JSON file that we store.

    {"format_version":7,"checksum":"<digest of all the bytes after this comma>",...fields}

The version is read first, so a later release may change everything else.
"""

import json
import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError
from typing_extensions import Self

from graph_backend._errors import DamagedError, NewerFormatError, UnknownFormatError
from graph_backend.cache.key import DIGEST_PATTERN, digest

FORMAT_VERSION = 7
MAX_DOCUMENT_BYTES = 16 * 2**20
HEAD_BYTES = 128  # enough for `is_shipped`

Digest = Annotated[str, StringConstraints(pattern=f"^{DIGEST_PATTERN}$")]
_HEAD = '{"format_version":%s,"checksum":"%s",'
_READABLE = "|".join(map(str, range(1, FORMAT_VERSION + 1)))
_HEAD_PATTERN = re.compile((re.escape(_HEAD) % (f"({_READABLE})", f"({DIGEST_PATTERN})")).encode())


class Frozen(BaseModel):
    """Fields that are checked when they are read, and never change."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Document(Frozen):
    """Fields that are stored as one file."""

    def encode(self) -> bytes:
        text = json.dumps(self.model_dump(mode="json"), separators=(",", ":"))
        # Paths can hold bytes that are not UTF-8, which JSON parsers refuse.
        fields = re.sub(r"(?<!\\ud[89ab]..)\\udc(?=[89a-f].)", r"\\u00", text)[1:].encode()
        return (_HEAD % (FORMAT_VERSION, digest(fields))).encode() + fields

    @classmethod
    def decode(cls, data: bytes) -> Self:
        checked_version(data)
        return cls.parse(data)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Reads the fields of a document whose checksum holds."""
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            if any(each["type"] == "missing" and len(each["loc"]) == 1 for each in error.errors()):
                raise misplaced(data) from error
            raise DamagedError(f"its field {error.errors()[0]['loc']} is not valid") from error


def checked_version(data: bytes) -> int:
    """Returns the format version of a document that is whole, and that this release can read."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise DamagedError(f"it is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    head = _HEAD_PATTERN.match(data)
    if head and head[2].decode() == digest(memoryview(data)[head.end() :]):
        return int(head[1])
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        raise DamagedError("it is not valid JSON") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"it has format version {version}, newer than this release's {FORMAT_VERSION}; "
            "upgrade ascend-graph to use it"
        )
    raise DamagedError("its checksum does not match")


def is_shipped(data: bytes) -> bool | None:
    """Whether a document is wrapped as in a remote or a bundle. None if it is no document."""
    head = _HEAD_PATTERN.match(data)
    return head and data.startswith(b'"document":', head.end())


def misplaced(data: bytes) -> UnknownFormatError:
    """The error for a document that is whole, but was written as something else."""
    what = "a remote's or a bundle's file" if is_shipped(data) else "of another kind"
    return UnknownFormatError(f"it is {what}, and does not belong here")
