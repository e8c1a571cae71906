"""Where each file lives under a cache root, and how it is read and written."""

import contextlib
import errno
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

from graph_backend._errors import DamagedError, UnknownFormatError
from graph_backend.cache import document, temporary, trust
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.document import MAX_DOCUMENT_BYTES, Document
from graph_backend.cache.key import DIGEST_PATTERN, digest, hasher
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.manifest import (
    AnyManifest,
    Blob,
    Entry,
    Manifest,
    PieceRecord,
    decode_manifest,
)

D = TypeVar("D", bound=Document)
T = TypeVar("T")
CHUNK_BYTES = 2**20
ReadBlob = Callable[[Blob], Iterable[bytes]]  # raises DamagedError, at the latest after the end

_JSON = rf"{DIGEST_PATTERN}\.json"
# For each folder, the names that are ours, level by level. All else is never touched.
_NAMES = {
    "entries": (DIGEST_PATTERN, _JSON),
    "direct": (DIGEST_PATTERN, _JSON),
    "objects": ("[0-9a-f]{2}", DIGEST_PATTERN),
    "pieces": (_JSON,),
    "plans": (DIGEST_PATTERN, _JSON),
    "usage": (_JSON,),
    "damaged": (_JSON,),
    "locks": (rf"{DIGEST_PATTERN}\.lock",),
    "starts": (rf"{DIGEST_PATTERN}\.log",),
    "tmp": (rf"{DIGEST_PATTERN}\.tmp",),
}
_DECODERS: dict[str, Callable[[bytes], Document]] = {
    "entries": decode_manifest,
    "direct": DirectRecord.decode,
    "pieces": PieceRecord.decode,
    "plans": KVPlan.decode,
}


@dataclass(frozen=True)
class Layout:
    """With `checks_owners`, as where entries will be run, a planted file cannot be read."""

    root: Path
    checks_owners: bool = field(default=False, compare=False)
    _owners: set[int] = field(default_factory=set, init=False, compare=False)  # who has passed

    def manifest(self, key: str, entry_id: str) -> Path:
        return self.root / f"entries/{key}/{entry_id}.json"

    def record(self, key: str, record_id: str) -> Path:
        return self.root / f"direct/{key}/{record_id}.json"

    def blob(self, name: str) -> Path:
        return self.root / f"objects/{name[:2]}/{name}"

    def piece(self, key: str) -> Path:
        return self.root / f"pieces/{key}.json"

    def plan(self, scope: str, plan_id: str) -> Path:
        return self.root / f"plans/{scope}/{plan_id}.json"

    def usage(self, model: str) -> Path:
        return self.root / f"usage/{digest(model)}.json"

    def damaged(self, entry_id: str) -> Path:
        return self.root / f"damaged/{entry_id}.json"

    def temporary(self) -> Path:
        return self.root / "tmp" / temporary.name()

    def start_log(self) -> Path:
        return self.root / f"starts/{uuid.uuid4().hex}.log"

    def build_lock(self, name: str) -> Path:
        return self.root / f"locks/{name}.lock"

    @property
    def store_lock(self) -> Path:
        return self.root / "locks/store.lock"

    def distrust(self) -> str | None:
        """Why code must not be loaded from this root, if it must not."""
        for folder in (self.root / name for name in ("", "entries", "direct", "objects", "pieces")):
            try:
                trust.owner(self.root, folder)
                if folder.stat().st_mode & stat.S_IWOTH:
                    return (
                        f"any user can write to {folder}, and cache entries are code; "
                        "remove that right (chmod o-w) or choose another folder"
                    )
            except trust.Planted as error:
                return str(error)
            except OSError:
                continue  # it is yet to be made, and each file is checked when it is read
        return self.mistaken_remote()

    def mistaken_remote(self) -> str | None:
        """Why this folder is no cache root, if it holds a remote's documents and no others."""
        has_shipped = False
        for head in self._heads("entries", "plans"):
            if document.is_local(head):
                return None
            has_shipped |= document.is_shipped(head)
        if not has_shipped:
            return None
        return (
            f"{self.root} is a remote or an unpacked bundle, and no cache folder; "
            "choose another folder, and `pull` or `import` into that"
        )

    def is_cache(self) -> bool:
        """Whether we have written here. Another program's files may be named like ours."""
        return os.path.exists(self.store_lock) or any(
            map(document.is_local, self._heads(*_DECODERS, "usage"))
        )

    def is_unknown(self, path: Path) -> bool:
        """Whether a document is of a newer format or of another kind, and so has to stay."""
        try:
            self._decode(path, _DECODERS.get(self.name(path).partition("/")[0], Document.decode))
        except (OSError, DamagedError):
            return False
        except UnknownFormatError:
            return True
        return False

    def files_elsewhere(self) -> Iterator[Path]:
        """Files that are named like documents, in folders that a later release may have added."""
        for folder in set(os.listdir(self.root)) - _NAMES.keys():
            for depth in range(3):
                with contextlib.suppress(OSError):
                    yield from map(Path, _walk(f"{self.root}/{folder}", (*[".*"] * depth, _JSON)))

    def files(self, folder: str, *below: str) -> list[Path]:
        """Our files in one of the root's folders. Links inside it are not followed."""
        found = _walk(os.path.join(self.root, folder, *below), _NAMES[folder][len(below) :])
        return list(map(Path, sorted(found)))

    def read_manifest(self, path: Path) -> AnyManifest:
        manifest = self._decode(path, decode_manifest)
        if (manifest.key, manifest.id) != (path.parent.name, path.stem):
            raise DamagedError(f"{self.name(path)} belongs to another entry")
        return manifest

    def read_record(self, path: Path) -> DirectRecord:
        record = self.read_document(path, DirectRecord)
        if (record.key, record.id) != (path.parent.name, path.stem):
            raise DamagedError(f"{self.name(path)} belongs to another record")
        return record

    def read_entry(self, manifest: Manifest) -> Entry:
        return Entry(
            manifest, {name: self.read_blob(blob) for name, blob in manifest.blobs.items()}
        )

    def read_document(self, path: Path, kind: type[D]) -> D:
        """Raises FileNotFoundError if it is gone, which is no damage."""
        return self._decode(path, kind.decode)

    def read_blob(self, blob: Blob) -> bytes:
        return b"".join(self.stream_blob(blob))

    def stream_blob(self, blob: Blob) -> Iterator[bytes]:
        path = self.blob(blob.digest)
        try:
            with self._open(path) as file:
                yield from checked(chunks_of(file), blob, self.name(path))
        except FileNotFoundError as error:
            raise DamagedError(f"{self.name(path)} is missing") from error

    def check_blob(self, blob: Blob) -> None:
        for _ in self.stream_blob(blob):
            pass

    def has_blob(self, blob: Blob) -> bool:
        try:
            self.check_blob(blob)
        except (OSError, DamagedError):
            return False
        return True

    def write_entry(self, entry: Entry) -> None:
        self.write_manifest(entry.manifest, lambda blob: [entry.contents[blob.digest]])

    def write_manifest(self, manifest: AnyManifest, read: ReadBlob) -> None:
        """The caller holds the store's lock, so that `prune` takes no new file for an orphan."""
        self._write_blobs(manifest.blobs.values(), read)
        for piece in manifest.pieces if isinstance(manifest, Manifest) else ():
            self.write(self.piece(piece.key), piece.encode())
        self.write(self.manifest(manifest.key, manifest.id), manifest.encode())

    def write_record(self, record: DirectRecord, read: ReadBlob) -> None:
        """Under the store's lock too."""
        self._write_blobs(record.blobs.values(), read)
        self.write(self.record(record.key, record.id), record.encode())

    def write(self, path: Path, content: bytes) -> None:
        """Never over a document that this release does not understand."""
        if not self.is_unknown(path):
            self.write_chunks(path, [content])

    def try_writing(self) -> None:
        """Raises OSError where the root is read-only or full."""
        self.write(probe := self.temporary(), b"probe")
        probe.unlink(missing_ok=True)

    def write_chunks(self, path: Path, chunks: Iterable[bytes]) -> None:
        """Readers see the whole file or none. No fsync: checksums catch what a crash tears."""
        self.make_folder((partial := self.temporary()).parent)
        with temporary.replacing(path, partial, 0o664) as file:
            file.writelines(chunks)
            self.make_folder(path.parent)

    def make_folder(self, folder: Path) -> None:
        """Never writable by all, whatever the umask."""
        if folder != self.root:
            self.make_folder(folder.parent)
        folder.mkdir(mode=0o775, parents=True, exist_ok=True)

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _write_blobs(self, blobs: Iterable[Blob], read: ReadBlob) -> None:
        for blob in blobs:
            if not self.has_blob(blob):
                self.write_chunks(self.blob(blob.digest), read(blob))

    def _heads(self, *folders: str) -> Iterator[bytes]:
        for folder in folders:
            with contextlib.suppress(OSError):
                for path in _walk(f"{self.root}/{folder}", _NAMES[folder]):
                    with contextlib.suppress(OSError, DamagedError), self._open(Path(path)) as file:
                        yield file.read(document.HEAD_BYTES)

    def _decode(self, path: Path, decode: Callable[[bytes], T]) -> T:
        with self._open(path) as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_DOCUMENT_BYTES) + 1)
        try:
            return decode(data)
        except (DamagedError, UnknownFormatError) as error:
            raise type(error)(f"{self.name(path)}: {error}") from error

    def _open(self, path: Path) -> IO[bytes]:
        # Non-blocking, so that a pipe in a file's place cannot hang a start.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if self.checks_owners and not (trust.is_own(status) or status.st_uid in self._owners):
                # Now, since another user may have made the root after the start looked at it.
                self._owners.add(trust.owner(self.root, path))
                if status.st_uid not in self._owners:
                    raise FileNotFoundError(errno.ENOENT, "it was replaced just now", str(path))
            if not stat.S_ISREG(status.st_mode):
                raise DamagedError(f"{self.name(path)} is not a file")
        except BaseException:
            os.close(descriptor)
            raise
        return open(descriptor, "rb")


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def checked(chunks: Iterable[bytes], blob: Blob, name: str) -> Iterator[bytes]:
    """Passes the chunks on, and raises if they turn out not to be the blob."""
    hashed, size = hasher(), 0
    for chunk in chunks:
        size += len(chunk)
        if size > blob.size:
            break
        hashed.update(chunk)
        yield chunk
    if (size, hashed.hexdigest()) != (blob.size, blob.digest):
        raise DamagedError(f"{name} does not match its checksum")


def is_ours(name: str, *, as_folder: bool = False) -> bool:
    """Whether a path below a root, with forward slashes, is one that we would write."""
    folder, *parts = name.split("/")
    patterns = _NAMES.get(folder, ())
    fits = len(parts) < len(patterns) if as_folder else 0 < len(parts) == len(patterns)
    return fits and all(map(re.fullmatch, patterns, parts))


def _walk(folder: str, names: tuple[str, ...]) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for child in (child for child in listing if re.fullmatch(names[0], child.name)):
            if len(names) == 1 and child.is_file(follow_symlinks=False):
                yield child.path
            elif len(names) > 1 and child.is_dir(follow_symlinks=False):
                yield from _walk(child.path, names[1:])
