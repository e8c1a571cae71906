"""Where each file lives under a cache root, and how it is read and written."""

import contextlib
import os
import re
import stat
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from graph_backend._errors import DamagedError, NewerFormatError
from graph_backend.cache.document import MAX_DOCUMENT_BYTES, Document
from graph_backend.cache.key import DIGEST_PATTERN, digest
from graph_backend.cache.manifest import Blob, Entry, Manifest

D = TypeVar("D", bound=Document)

_JSON = rf"{DIGEST_PATTERN}\.json"
# For each folder, the names that are ours, level by level. All else is never touched.
_NAMES = {
    "entries": (DIGEST_PATTERN, _JSON),
    "objects": ("[0-9a-f]{2}", DIGEST_PATTERN),
    "pieces": (_JSON,),
    "plans": (DIGEST_PATTERN, _JSON),
    "usage": (_JSON,),
    "damaged": (_JSON,),
    "locks": (rf"{DIGEST_PATTERN}\.lock",),
    "tmp": (rf"{DIGEST_PATTERN}\.tmp",),
}


@dataclass(frozen=True)
class Layout:
    root: Path

    def manifest(self, key: str, entry_id: str) -> Path:
        return self.root / f"entries/{key}/{entry_id}.json"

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
        return self.root / f"tmp/{uuid.uuid4().hex}.tmp"

    def build_lock(self, name: str) -> Path:
        return self.root / f"locks/{name}.lock"

    @property
    def store_lock(self) -> Path:
        return self.root / "locks/store.lock"

    def distrust(self) -> str | None:
        """Why code must not be loaded from this root, if it must not."""
        for folder in (self.root / name for name in ("", "entries", "objects", "pieces")):
            with contextlib.suppress(OSError):
                if folder.stat().st_mode & stat.S_IWOTH:
                    return (
                        f"any user can write to {folder}, and cache entries are code; "
                        "remove that right (chmod o-w) or choose another folder"
                    )
        return None

    def files(self, folder: str, *below: str) -> list[Path]:
        """Our files in one of the root's folders. Links inside it are not followed."""
        found = _walk(os.path.join(self.root, folder, *below), _NAMES[folder][len(below) :])
        return list(map(Path, sorted(found)))

    def read_manifest(self, path: Path) -> Manifest:
        manifest = self.read_document(path, Manifest)
        if (manifest.key, manifest.id) != (path.parent.name, path.stem):
            raise DamagedError(f"{self.name(path)} belongs to another entry")
        return manifest

    def read_entry(self, manifest: Manifest) -> Entry:
        return Entry(
            manifest, {name: self.read_blob(blob) for name, blob in manifest.blobs.items()}
        )

    def read_document(self, path: Path, kind: type[D]) -> D:
        """Raises FileNotFoundError if it is gone, which is no damage."""
        data = self._read(path, MAX_DOCUMENT_BYTES)
        try:
            return kind.decode(data)
        except (DamagedError, NewerFormatError) as error:
            raise type(error)(f"{self.name(path)}: {error}") from error

    def read_blob(self, blob: Blob) -> bytes:
        path = self.blob(blob.digest)
        try:
            content = self._read(path, blob.size)
        except FileNotFoundError as error:
            raise DamagedError(f"{self.name(path)} is missing") from error
        if digest(content) != blob.digest:
            raise DamagedError(f"{self.name(path)} does not match its checksum")
        return content

    def write_entry(self, entry: Entry) -> None:
        """The caller holds the store's lock, so that `prune` takes no new file for an orphan."""
        manifest = entry.manifest
        for name, blob in manifest.blobs.items():
            try:
                self.read_blob(blob)
            except (OSError, DamagedError):
                self.write(self.blob(name), entry.contents[name])
        for piece in manifest.pieces:
            self.write(self.piece(piece.key), piece.encode())
        self.write(self.manifest(manifest.key, manifest.id), manifest.encode())

    def write(self, path: Path, content: bytes) -> None:
        """Readers see the whole file or none. No fsync: checksums catch what a crash tears."""
        temporary = self.temporary()
        self.make_folder(temporary.parent)
        try:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o664)
            with open(descriptor, "wb") as file:
                file.write(content)
            self.make_folder(path.parent)
            os.replace(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise

    def make_folder(self, folder: Path) -> None:
        """Never writable by all, whatever the umask."""
        if folder != self.root:
            self.make_folder(folder.parent)
        folder.mkdir(mode=0o775, parents=True, exist_ok=True)

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _read(self, path: Path, limit: int) -> bytes:
        # Non-blocking, so that a pipe in a file's place cannot hang a start.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise DamagedError(f"{self.name(path)} is not a file")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(min(status.st_size, limit) + 1)
        finally:
            os.close(descriptor)


def is_ours(name: str, *, as_folder: bool = False) -> bool:
    """Whether a path below a root, with forward slashes, is one that we would write."""
    folder, *parts = name.split("/")
    patterns = _NAMES.get(folder, ())
    fits = len(parts) < len(patterns) if as_folder else 0 < len(parts) == len(patterns)
    return fits and all(map(re.fullmatch, patterns, parts))


def _walk(folder: str, names: tuple[str, ...]) -> Iterator[str]:
    try:
        with os.scandir(folder) as listing:
            children = [child for child in listing if re.fullmatch(names[0], child.name)]
    except (FileNotFoundError, NotADirectoryError):
        return
    for child in children:
        if len(names) == 1 and child.is_file(follow_symlinks=False):
            yield child.path
        elif len(names) > 1 and child.is_dir(follow_symlinks=False):
            yield from _walk(child.path, names[1:])
