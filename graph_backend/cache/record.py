"""The record: a kind, a key, named files, and references to other records.

The store needs no more than the fields of `Record` to copy, check and prune one. A kind, in
`kinds/`, adds its own. docs/cache-format.md specifies them all.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, NonNegativeInt, StringConstraints, ValidationInfo

from graph_backend._errors import DamagedError
from graph_backend.cache import harmless
from graph_backend.cache.document import Digest, Document, Frozen
from graph_backend.cache.key import digest, hasher


def _label(model: str, info: ValidationInfo) -> str:
    """A record that is read keeps the label that it was written with."""
    return model if info.mode == "json" else harmless.label(model)


def _inside_a_folder(path: str) -> str:
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("it is no plain relative path")
    return path


Files = Mapping[str, bytes]
RelativePath = Annotated[str, AfterValidator(_inside_a_folder)]
Seconds = Annotated[float, Field(ge=0, lt=2**37)]


class Blob(Frozen):
    """A reference to an object: an immutable file that is named after its content."""

    digest: Digest
    size: NonNegativeInt

    @property
    def name(self) -> str:
        return f"objects/{self.digest[:2]}/{self.digest}"

    def checked(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Passes the chunks on, and raises if they turn out not to be this object."""
        hashed, size = hasher(), 0
        for chunk in chunks:
            size += len(chunk)
            if size > self.size:
                break
            hashed.update(chunk)
            yield chunk
        if (size, hashed.hexdigest()) != (self.size, self.digest):
            raise DamagedError(f"{self.name} does not match its checksum")


ReadBlob = Callable[[Blob], Iterable[bytes]]  # raises DamagedError, at the latest after the end


def blobs_of(files: Files) -> dict[str, Blob]:
    return {name: Blob(digest=digest(data), size=len(data)) for name, data in files.items()}


class Record(Document):
    """One key can have several records, which differ in `id`."""

    folder: ClassVar[str]  # of the store, where this kind lies
    noun: ClassVar[str | None] = None  # what a warning calls it; None if its loss is no news
    is_one_per_key: ClassVar[bool] = False  # its id is its key, so finding it takes no listing
    is_shared: ClassVar[bool] = False  # it stays for as long as another record uses it

    kind: Annotated[str, StringConstraints(pattern=r"^[a-z_]+$")]
    key: Digest
    id: Digest
    model: Annotated[str, AfterValidator(_label)] = ""
    ingredients: dict[str, str] = Field(default_factory=dict)  # what the key is a digest of
    reads: dict[str, str] = Field(default_factory=dict)  # what must also hold, for a hit
    files: Mapping[RelativePath, Blob] = Field(default_factory=dict)
    uses: dict[str, Digest] = Field(default_factory=dict)  # the ids of shared records, by role
    needs: dict[Digest, Digest] = Field(default_factory=dict)  # entries that it dies with: id, key

    @classmethod
    def prefix(cls, key: str) -> str:
        """Names the folder that holds a key's records, or its only record."""
        return f"{cls.folder}/{key}" + ".json" * cls.is_one_per_key

    @property
    def name(self) -> str:
        return self.prefix(self.key) + f"/{self.id}.json" * (not self.is_one_per_key)

    @property
    def blobs(self) -> list[Blob]:
        return list({blob.digest: blob for blob in self.files.values()}.values())

    @property
    def travels(self) -> bool:
        """Whether bundles and remotes take it."""
        return not self.is_one_per_key

    @property
    def replaces(self) -> Sequence[str]:
        """The ids of the records that have nothing which this one lacks. `prune` removes them."""
        return ()

    @property
    def companions(self) -> Sequence[str]:
        """The keys of entries that are of no model, and are shipped along with this one."""
        return ()

    def parts(self) -> Sequence["Record"]:
        """Returns the records that follow from this one. A cache writes them beside it."""
        return ()


class Entry(Record):
    """A record that `list` shows. One of a kind that this release lacks is read as this class."""

    folder = "entries"
    noun = "cache entry"

    subkind: Annotated[str, StringConstraints(pattern=r"^[a-z_]*$")] = ""
    batch_size: int = 0
    compiler: str
    created: Seconds
    compile_seconds: Seconds
    settings: dict[str, str] = Field(default_factory=dict)  # as the user knows them
    inputs: str = ""  # what it is for, in a few words
