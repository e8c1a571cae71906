"""The envelope of every JSON file in the cache.

    {"format_version": 1, "checksum": "<digest of the other fields>", ...fields}

The version is read first, so a later release may change everything else.
"""

import json
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from graph_backend._errors import DamagedError, NewerFormatError
from graph_backend.cache.key import DIGEST_PATTERN, digest_json

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 16 * 2**20

Digest = Annotated[str, StringConstraints(pattern=f"^{DIGEST_PATTERN}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Document(Record):
    def encode(self) -> bytes:
        fields = self.model_dump(mode="json")
        envelope = {"format_version": FORMAT_VERSION, "checksum": digest_json(fields)}
        return json.dumps(envelope | fields, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if len(data) > MAX_DOCUMENT_BYTES:
            raise DamagedError(f"it is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise DamagedError("it is not valid JSON") from error
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if type(version) is not int or version < 1:
            raise DamagedError("it has no format version")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"it has format version {version}, newer than this release's {FORMAT_VERSION}; "
                "upgrade ascend-graph to use it"
            )
        if fields.pop("checksum", None) != digest_json(fields):
            raise DamagedError("its checksum does not match")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise DamagedError(f"its field {error.errors()[0]['loc']} is not valid") from error
