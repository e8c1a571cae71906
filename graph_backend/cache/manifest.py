"""What an entry is made of. docs/cache-format.md specifies the fields."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, StringConstraints, ValidationInfo

from graph_backend.cache import harmless
from graph_backend.cache.document import Digest, Document, Record
from graph_backend.cache.key import digest

FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,200}$")]
Files = Mapping[str, bytes]
GRAPH_KINDS = ("graph", "dynamic_graph", "prefill_graph")
_KIND = re.compile(rb'[^,]*,[^,]*,"kind":"(\w+)"')


def _label(model: str, info: ValidationInfo) -> str:
    """A document that is read stays as it was written."""
    return model if info.mode == "json" else harmless.label(model)


Label = Annotated[str, AfterValidator(_label)]


class Blob(Record):
    """A reference to an immutable file that is named after its content."""

    digest: Digest
    size: NonNegativeInt

    @classmethod
    def of(cls, content: bytes) -> "Blob":
        return cls(digest=digest(content), size=len(content))


class PieceRecord(Document):
    """One compiled part of a graph. Stored on its own too, for other entries to find."""

    key: Digest
    files: dict[FileName, Blob]

    @classmethod
    def of(cls, key: str, files: Files) -> "PieceRecord":
        return cls(key=key, files={name: Blob.of(content) for name, content in files.items()})


class CallingConvention(Record):
    """How to call an entry's program. Its inputs: `weights`, the tensor arguments, `symbols`."""

    weights: list[str]
    written_inputs: list[int]
    written_attributes: list[str]
    precision: str
    output_form: str
    padded_sizes: list[int] = Field(default_factory=list)
    output_axes: list[list[int]] = Field(default_factory=list)
    eager_sizes: list[int] = Field(default_factory=list)
    reads_strides: bool = False
    enters_autocast: bool = False
    between_graphs: list[str] = Field(default_factory=list)
    symbols: list[str] = Field(default_factory=list)
    conditions: list[str] = Field(default_factory=list)  # Python, on the symbols
    split_conditions: list[str] | None = None  # on `batch`, for a larger one to run in parts


class _Manifest(Document):
    kind: Annotated[str, StringConstraints(pattern=r"^[a-z_]+$")] = "graph"
    id: Digest
    key: Digest
    model: Label
    batch_size: int
    compiler: str
    created: Annotated[float, Field(ge=0, lt=2**37)]
    compile_seconds: Annotated[float, Field(ge=0, lt=2**37)]
    kv_plan: Digest | None
    ingredients: dict[str, str]

    @property
    def kv_plans(self) -> list[str]:
        return [self.kv_plan] if self.kv_plan else []


class Manifest(_Manifest):
    """One bucket's graph."""

    reads: dict[str, str]
    calling: CallingConvention
    program: Blob
    pieces: list[PieceRecord]
    traced_graph: Digest | None = None  # takes the place of `reads`, where they cannot tell all
    inputs: str = ""
    settings: dict[str, str] = Field(default_factory=dict)

    @property
    def blobs(self) -> dict[str, Blob]:
        files = (blob for piece in self.pieces for blob in piece.files.values())
        return {blob.digest: blob for blob in (self.program, *files)}


def _inside_a_folder(path: str) -> str:
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("it is no plain relative path")
    return path


class FolderFile(Blob):
    executable: bool = False
    has_paths: bool = False  # into its own folder, which a restore rewrites


class FolderManifest(_Manifest):
    """What an engine has compiled into one of its folders."""

    files: dict[Annotated[str, AfterValidator(_inside_a_folder)], FolderFile]
    built_with: list[str]  # the kinds of the other folders that the start filled
    earlier_kv_plans: list[Digest]

    @property
    def blobs(self) -> dict[str, Blob]:
        return {file.digest: file for file in self.files.values()}

    @property
    def kv_plans(self) -> list[str]:
        return [*super().kv_plans, *self.earlier_kv_plans]


AnyManifest = Manifest | FolderManifest


def decode_manifest(data: bytes) -> AnyManifest:
    """The kind follows the checksum. Before version 3, every entry was a graph."""
    found = _KIND.match(data)
    is_graph = found is None or found[1].decode() in GRAPH_KINDS
    return Manifest.decode(data) if is_graph else FolderManifest.decode(data)


@dataclass(frozen=True)
class Entry:
    """A manifest with its files in memory, by digest. Nothing on disk can change it any more."""

    manifest: Manifest
    contents: Mapping[str, bytes]

    @property
    def program(self) -> str:
        return self.contents[self.manifest.program.digest].decode()

    def files(self, piece: PieceRecord) -> Files:
        return {name: self.contents[blob.digest] for name, blob in piece.files.items()}
