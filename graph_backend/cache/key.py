"""Digests, and the key that names a graph."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import xxhash

from graph_backend.cache import harmless

DIGEST_PATTERN = "[0-9a-f]{32}"


def digest(data: bytes | memoryview | str) -> str:
    if isinstance(data, str):
        data = data.encode(errors="backslashreplace")
    return xxhash.xxh3_128_hexdigest(data)


def hasher() -> xxhash.xxh3_128:
    """For a `digest` of content that comes in parts."""
    return xxhash.xxh3_128()


def digest_json(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True, separators=(",", ":")))


@dataclass(frozen=True)
class GraphKey:
    """All that is known to shape a graph before tracing. Named, so that a miss can be explained.

    Ingredients are stored and logged, so each that is not known to be harmless becomes its hash.
    """

    ingredients: Mapping[str, str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "ingredients", harmless.values(self.ingredients))

    @cached_property
    def digest(self) -> str:
        return digest_json(dict(self.ingredients))

    def entry_id(
        self,
        reads: Mapping[str, str],
        traced_graph: str | None = None,
        conditions: Sequence[str] = (),
    ) -> str:
        """One key can have several entries, whose traces read or assumed different things."""
        return digest_json([self.digest, traced_graph or dict(reads), *conditions])
