"""A compiled graph, and the pieces that it is made of."""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field, StringConstraints, field_validator

from graph_backend.cache.document import Digest, Frozen
from graph_backend.cache.record import Blob, Entry, Files, Record

T = TypeVar("T")
PROGRAM = "program.py"  # it calls `piece_0`, `piece_1` and so on
_FILE_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,200}"  # compilers use these as paths


class PieceRecord(Record):
    """One compiled part of a graph, which other graphs can find and reuse."""

    folder = "pieces"
    is_one_per_key = is_shared = True

    kind: str = "piece"
    files: Mapping[Annotated[str, StringConstraints(pattern=f"^{_FILE_NAME}$")], Blob]


class CallingConvention(Frozen):
    """How to call a graph's program. Its inputs: `weights`, the tensor arguments, `symbols`."""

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


class GraphRecord(Entry):
    """The graph for one batch size, or a dynamic graph, whose `batch_size` is 0."""

    kind: str = "graph"
    files: Mapping[Annotated[str, StringConstraints(pattern=rf"^(piece_\d+/)?{_FILE_NAME}$")], Blob]
    calling: CallingConvention
    traced_graph: Digest | None = None  # takes the place of `reads`, where they cannot tell all

    @field_validator("files")
    @classmethod
    def _has_a_program(cls, files: Mapping[str, Blob]) -> Mapping[str, Blob]:
        if PROGRAM not in files:
            raise ValueError("it has no program")
        return files

    @property
    def kv_plan(self) -> str | None:
        return self.uses.get("kv_plan")

    def parts(self) -> Sequence[PieceRecord]:
        return [
            PieceRecord(key=self.uses[piece], id=self.uses[piece], files=files)
            for piece, files in by_piece(self.files).items()
            if piece in self.uses
        ]


class GraphFiles(NamedTuple):
    """A graph's record with its files in memory, where nothing on disk can change them."""

    record: GraphRecord
    files: Files

    @property
    def program(self) -> str:
        return self.files[PROGRAM].decode()


def by_piece(files: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Sorts a graph's files by their piece, which is named as its program calls it."""
    pieces: dict[str, dict[str, T]] = {}
    for path, file in files.items():
        piece, _, name = path.rpartition("/")
        if piece:
            pieces.setdefault(piece, {})[name] = file
    return pieces
