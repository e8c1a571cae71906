"""What an engine has compiled into one of its folders."""

from collections.abc import Mapping, Sequence

from pydantic import Field

from graph_backend.cache.document import Digest
from graph_backend.cache.record import Blob, Entry, RelativePath


class FolderFile(Blob):
    executable: bool = False
    has_paths: bool = False  # into its own folder, which a restore rewrites


class FolderRecord(Entry):
    """Its `subkind` says which folder. It uses the KV plans that it has served with."""

    kind: str = "folder"
    files: Mapping[RelativePath, FolderFile]
    built_with: list[str]  # the subkinds of the other folders that the start filled
    kernel_keys: list[Digest] = Field(default_factory=list)  # of the sets among those

    @property
    def companions(self) -> Sequence[str]:
        return self.kernel_keys
