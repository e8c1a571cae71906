"""Some of the kernels that one toolchain has compiled. A key's records together are its set."""

from collections.abc import Sequence

from pydantic import NonNegativeInt

from graph_backend.cache.document import Digest
from graph_backend.cache.record import Entry, RelativePath


class KernelsRecord(Entry):
    """Its `subkind` says which folder. Its files, in order, are the parts of one archive."""

    kind: str = "kernels"
    kernels: list[RelativePath]
    unpacked_bytes: NonNegativeInt
    merged_from: list[Digest]

    @property
    def replaces(self) -> Sequence[str]:
        return self.merged_from
