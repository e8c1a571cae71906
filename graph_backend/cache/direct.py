"""What a full start has verified, for later ones to go to its entries with no model."""

from collections.abc import Mapping

from pydantic import Field, NonNegativeInt

from graph_backend.cache.document import Digest, Document
from graph_backend.cache.manifest import Blob, FileName


class DirectRecord(Document):
    """It is no entry: it holds no graph, and lives only as long as the entries that it names.

    One with an `obstacle` has no files, and only tells why these entries need a full start.
    """

    id: Digest
    key: Digest
    model: str
    kv_plan: Digest
    ingredients: dict[str, str]
    reads: dict[str, str]
    entries: dict[Digest, Digest]  # the key of each, by id
    files: dict[FileName, Blob] = Field(default_factory=dict)
    host_bytes: NonNegativeInt = 0  # what converted weights take on a CPU
    obstacle: str | None = None

    @property
    def blobs(self) -> Mapping[str, Blob]:
        return {blob.digest: blob for blob in self.files.values()}
