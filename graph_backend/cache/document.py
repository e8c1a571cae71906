"""The envelope of every JSON file that we store.

    {"format_version":5,"checksum":"<digest of all the bytes after this comma>",...fields}

The version is read first, so a later release may change everything else.
"""

import json
import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from typing_extensions import Self

from graph_backend._errors import DamagedError, NewerFormatError, UnknownFormatError
from graph_backend.cache.key import DIGEST_PATTERN, digest

FORMAT_VERSION = 6
MAX_DOCUMENT_BYTES = 16 * 2**20

Digest = Annotated[str, StringConstraints(pattern=f"^{DIGEST_PATTERN}$")]
_HEAD = '{"format_version":%s,"checksum":"%s",'
_READABLE = "|".join(map(str, range(1, FORMAT_VERSION + 1)))
_HEAD_PATTERN = re.compile(
    (re.escape(_HEAD) % (f"(?:{_READABLE})", f"({DIGEST_PATTERN})")).encode()
)
HEAD_BYTES = 128  # enough for `is_local` and `is_shipped`
_SHIPPED = b'"document":'


def is_shipped(data: bytes) -> bool:
    """Whether a file starts as a document does in a remote or a bundle."""
    head = _HEAD_PATTERN.match(data)
    return head is not None and data.startswith(_SHIPPED, head.end())


def is_local(data: bytes) -> bool:
    """Whether a file starts as a document does under a cache root."""
    return _HEAD_PATTERN.match(data) is not None and not is_shipped(data)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Document(Record):
    """Keeps the version that it was read in. Fields that were added since have their defaults."""

    format_version: int = Field(default=FORMAT_VERSION, exclude=True)

    def encode(self) -> bytes:
        was_read = "format_version" in self.model_fields_set
        dumped = self.model_dump(mode="json", exclude_unset=was_read)
        text = json.dumps(dumped, separators=(",", ":"))
        # Paths can hold bytes that are not UTF-8, which JSON parsers refuse.
        fields = re.sub(r"(?<!\\ud[89ab]..)\\udc(?=[89a-f].)", r"\\u00", text)[1:].encode()
        return (_HEAD % (self.format_version, digest(fields))).encode() + fields

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if len(data) > MAX_DOCUMENT_BYTES:
            raise DamagedError(f"it is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        head = _HEAD_PATTERN.match(data)
        if head is None or head[1].decode() != digest(memoryview(data)[head.end() :]):
            raise _why_unreadable(data)
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            # The checksum holds, so a document that lacks a field was written as something else.
            if any(each["type"] == "missing" and len(each["loc"]) == 1 for each in error.errors()):
                what = "a remote's or a bundle's file" if is_shipped(data) else "of another kind"
                raise UnknownFormatError(f"it is {what}, and does not belong here") from error
            raise DamagedError(f"its field {error.errors()[0]['loc']} is not valid") from error


def _why_unreadable(data: bytes) -> Exception:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return DamagedError("it is not valid JSON")
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        return NewerFormatError(
            f"it has format version {version}, newer than this release's {FORMAT_VERSION}; "
            "upgrade ascend-graph to use it"
        )
    return DamagedError("its checksum does not match")
