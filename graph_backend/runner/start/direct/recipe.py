"""The files of a record: all that a direct start knows of the model."""

from graph_backend.cache.document import Digest, Document, Record
from graph_backend.runner.start.base import ModelFacts
from graph_backend.runner.start.direct.tokenizer import TokenizerFacts
from graph_backend.runner.start.direct.weights import Weight

RECIPE = "start.json"
TENSORS = "tensors.safetensors"  # the model's own buffers by path, and the probe by entry id
TOKENIZER = "tokenizer.json"


class RecordedGraph(Record):
    id: Digest
    sizes: tuple[int, ...]  # of a prefill graph's example


class Recipe(Document):
    facts: ModelFacts
    max_model_len: int
    vocab_size: int
    has_tokenizer: bool
    tokenizer: TokenizerFacts | None  # None for one that needs transformers
    step_bytes: int | None  # None where the KV size was given, and nothing was measured
    weights: list[Weight]
    caches: dict[str, int]  # by path, the place among all layers' keys and values
    graphs: list[RecordedGraph]  # in the order of loading
