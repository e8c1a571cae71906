"""Records in one place: a cache's root or layer, a remote, or a bundle. Nothing stored is run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from graph_backend._errors import DamagedError, UnknownFormatError, UntrustedError
from graph_backend.cache import kinds, layout
from graph_backend.cache.document import MAX_DOCUMENT_BYTES, checked_version
from graph_backend.cache.kinds.alias import models_by_entry
from graph_backend.cache.record import Blob, Entry, Files, ReadBlob, Record
from graph_backend.cache.signing import SignedDocument
from graph_backend.cache.storage.base import FileInfo, Storage

R = TypeVar("R", bound=Record)
T = TypeVar("T")
U = TypeVar("U")
FAULTS = (DamagedError, UnknownFormatError, UntrustedError)  # of one record, and not of its store


@dataclass(frozen=True)
class Stored(Generic[R]):
    """A record, and where it was found."""

    record: R
    store: "Store"
    info: FileInfo
    document: bytes | SignedDocument  # as it was written, in whichever format version

    def read(self, blob: Blob) -> Iterator[bytes]:
        return self.checked(blob, self.store.read_blob(blob))

    def checked(self, blob: Blob, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return chunks if isinstance(self.document, bytes) else self.document.checked(blob, chunks)

    def files(self) -> Files:
        blobs = self.record.blobs
        contents = self.store.map(lambda blob: b"".join(self.read(blob)), blobs)
        by_digest = {blob.digest: data for blob, data in zip(blobs, contents, strict=True)}
        return {name: by_digest[blob.digest] for name, blob in self.record.files.items()}


@dataclass
class Listing:
    """The records that could be read, and the fault of each other one, by its name."""

    records: list[Stored[Any]] = field(default_factory=list)
    faults: dict[str, Exception] = field(default_factory=dict)

    def of(self, kind: type[R]) -> list[Stored[R]]:
        return [each for each in self.records if isinstance(each.record, kind)]

    def entries_of(self, model: str | None) -> list[Stored[Entry]]:
        """Returns the entries that were built for a model or have served it. None means all."""
        models = models_by_entry(each.record for each in self.records)
        return [each for each in self.of(Entry) if model in (None, *models[each.record.id])]

    def failed(self, fault: type[Exception]) -> dict[str, str]:
        return {name: str(e) for name, e in self.faults.items() if isinstance(e, fault)}

    def whole(self) -> "Listing":
        """Raises if a record may not be read, since nothing can then be said of it."""
        for error in self.faults.values():
            if isinstance(error, OSError):
                raise error
        return self


class Store:
    """With a `signing_key`, it signs what it ships, and refuses what is not signed."""

    def __init__(self, storage: Storage, signing_key: bytes | None = None) -> None:
        self.storage, self._signing_key = storage, signing_key

    def find(self, kind: type[Record], key: str) -> Listing:
        prefix = kind.prefix(key)
        return self.read_all({prefix: FileInfo(0)} if kind.is_one_per_key else self.names(prefix))

    def survey(self, *folders: str) -> Listing:
        """Reads every record in these folders. It raises if one may not be read."""
        return self.read_all(self.names(*folders)).whole()

    def names(self, *folders: str) -> dict[str, FileInfo]:
        walks = (self.storage.walk(folder, layout.patterns(folder)) for folder in folders)
        return {name: info for walk in walks for name, info in sorted(walk)}

    def read_all(self, names: Mapping[str, FileInfo]) -> Listing:
        listing = Listing()
        results = self.map(lambda name: _or_fault(self.read, name, names[name]), list(names))
        for name, result in zip(names, results, strict=True):
            if isinstance(result, Stored):
                listing.records.append(result)
            elif not isinstance(result, FileNotFoundError):  # it was pruned just now
                listing.faults[name] = result
        return listing

    def read(self, name: str, info: FileInfo) -> Stored[Any]:
        data = self.read_document(name)
        try:
            signed = SignedDocument.decode(data) if self.storage.is_shipped else None
            if signed and self._signing_key:
                signed.require_signature(self._signing_key)
            record = kinds.decode(name, signed.document.encode() if signed else data)
            if record.name != name:
                raise DamagedError("it belongs under another name")
        except FAULTS as error:
            raise type(error)(f"{name}: {error}") from error
        return Stored(record, self, info, signed or data)

    def read_document(self, name: str) -> bytes:
        """Stops just past a document's limit."""
        chunks, size = [], 0
        for chunk in self.storage.read(name, MAX_DOCUMENT_BYTES + 1):
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_DOCUMENT_BYTES:
                break
        return b"".join(chunks)

    def read_blob(self, blob: Blob) -> Iterator[bytes]:
        try:
            yield from blob.checked(self.storage.read(blob.name, blob.size + 1))
        except FileNotFoundError as error:
            raise DamagedError(f"{blob.name} is missing") from error

    def has_blob(self, blob: Blob) -> bool:
        return _or_fault(drain, self.read_blob(blob)) is None

    def exists(self, name: str) -> bool:
        try:
            next(self.storage.read(name, 1), None)
        except FileNotFoundError:
            return False
        return True

    def is_unknown(self, name: str) -> bool:
        """Whether a document is of a newer format or of another kind, and so has to stay."""
        if name.startswith(layout.RECORD_FOLDERS):
            result: object = _or_fault(self.read, name, FileInfo(0))
        else:
            result = _or_fault(lambda: checked_version(self.read_document(name)))
        return isinstance(result, UnknownFormatError)

    def check(self, listing: Listing, listed: Mapping[str, FileInfo] | None = None) -> None:
        """Makes a fault of each record whose objects are not whole.

        It reads them all, apart from those that have the right size in `listed`.
        """
        checked = [each for each in listing.records if not each.record.is_shared]
        jobs = {
            _identity(each, blob): each.read(blob)
            for each in checked
            for blob in each.record.blobs
            if not (listed and blob.name in listed and listed[blob.name].size == blob.size)
        }
        results = self.map(lambda chunks: _or_fault(drain, chunks), list(jobs.values()))
        faults = {job: fault for job, fault in zip(jobs, results, strict=True) if fault}
        lost = set()
        for each in checked if faults else ():
            own = (faults.get(_identity(each, blob)) for blob in each.record.blobs)
            if fault := next(filter(None, own), None):
                if isinstance(fault, OSError):
                    raise fault
                lost.add(name := each.record.name)
                if self.exists(name):  # otherwise it was pruned just now
                    listing.faults[name] = fault
        listing.records = [each for each in listing.records if each.record.name not in lost]

    def publish(
        self,
        record: R,
        read: ReadBlob,
        document: bytes | None = None,
        missing: Sequence[Blob] | None = None,
        threads: int = 1,
    ) -> Stored[R]:
        """Writes the objects that are `missing` and then the record, so a kill breaks nothing.

        A record that is copied comes with the `document` that it was read from.
        """
        document = document or record.encode()
        if missing is None:
            are_there = zip(record.blobs, self.map(self.has_blob, record.blobs), strict=True)
            missing = [blob for blob, is_there in are_there if not is_there]
        if self.storage.is_shipped:
            # Signing reads every object, and so finds damage before any is sent.
            signed = SignedDocument.of(document, record.blobs, read, self._signing_key)
            self.write_blobs(missing, read, threads)
            self.storage.write(record.name, [data := signed.encode()], len(data))
            return Stored(record, self, FileInfo(len(data)), signed)
        self.write_blobs(missing, read, threads)  # with no lock, since a remote may be slow
        with self.storage.lock():
            self.write_blobs([blob for blob in record.blobs if not self.exists(blob.name)], read)
            for part in record.parts():
                self.write_document(part.name, part.encode())
            self.write_document(record.name, document)
        return Stored(record, self, FileInfo(len(document)), document)

    def copy(self, stored: Stored[R], missing: Sequence[Blob] | None = None) -> Stored[R]:
        """Publishes another store's record byte for byte."""
        document = stored.document
        data = document if isinstance(document, bytes) else document.document.encode()
        threads = stored.store.storage.threads
        return self.publish(stored.record, stored.read, data, missing, threads)

    def write_blobs(self, blobs: Sequence[Blob], read: ReadBlob, threads: int = 1) -> None:
        self.map(lambda blob: self.storage.write(blob.name, read(blob), blob.size), blobs, threads)

    def write_document(self, name: str, data: bytes) -> None:
        """It never writes over a document that this release does not understand."""
        if not self.is_unknown(name):
            self.storage.write(name, [data], len(data))

    def remove(self, names: Iterable[str]) -> None:
        self.map(self.storage.delete, list(names))

    def map(self, function: Callable[[T], U], items: Sequence[T], threads: int = 1) -> list[U]:
        """Runs side by side where each call waits for a remote."""
        threads = min(max(threads, self.storage.threads), len(items))
        if threads <= 1:
            return list(map(function, items))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(function, items))


def drain(chunks: Iterable[bytes]) -> None:
    """Reads an object only for the check at its end."""
    for _ in chunks:
        pass


def _or_fault(function: Callable[..., T], *arguments: Any) -> T | Exception:
    try:
        return function(*arguments)
    except (*FAULTS, OSError) as error:
        return error


def _identity(stored: Stored[Any], blob: Blob) -> tuple[str, int, str | None]:
    """Two records that say the same of an object need it checked only once."""
    signed = stored.document
    return (
        blob.digest,
        blob.size,
        None if isinstance(signed, bytes) else signed.sha256.get(blob.digest),
    )
