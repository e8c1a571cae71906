"""A KV-cache size that graphs were built for."""

from pydantic import PositiveInt

from graph_backend.cache.key import digest_json
from graph_backend.cache.record import Record


class KVPlan(Record):
    """Its key is a digest of the model's kind and block layout."""

    folder = "plans"
    noun = "KV-cache plan"
    is_shared = True

    kind: str = "kv_plan"
    block_bytes: PositiveInt
    num_blocks: PositiveInt

    @classmethod
    def of(cls, key: str, model: str, block_bytes: int, num_blocks: int) -> "KVPlan":
        plan_id = digest_json([key, block_bytes * num_blocks])
        return cls(key=key, id=plan_id, model=model, block_bytes=block_bytes, num_blocks=num_blocks)

    @property
    def bytes(self) -> int:
        return self.num_blocks * self.block_bytes
