"""The record of a KV-cache size."""

from pydantic import PositiveInt

from graph_backend.cache.document import Digest, Document
from graph_backend.cache.key import digest_json
from graph_backend.cache.manifest import Label


class KVPlan(Document):
    """A KV-cache size that graphs were built for. `scope` is the model and its block layout."""

    scope: Digest
    model: Label
    block_bytes: PositiveInt
    num_blocks: PositiveInt

    @property
    def bytes(self) -> int:
        return self.num_blocks * self.block_bytes

    @property
    def id(self) -> str:
        return digest_json([self.scope, self.bytes])
