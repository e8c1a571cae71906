"""A folder of this machine: a cache's root, a read-only layer, or the folder behind a remote."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from graph_backend._errors import DamagedError
from graph_backend.cache import document, layout
from graph_backend.cache.storage import locks, temporary, trust
from graph_backend.cache.storage.base import FileInfo, Storage, chunks_of

_STORE_PATIENCE = 120
_WITH_CODE = ("", "entries", "direct", "objects", "pieces")


class LocalStorage(Storage):
    """With `checks_owners`, as where entries will be run, a planted file cannot be read."""

    is_shipped = False

    def __init__(self, root: Path, *, checks_owners: bool = False) -> None:
        self.root, self.location, self._checks_owners = root, str(root), checks_owners
        self._owners: set[int] = set()  # those who have passed the check

    def walk(self, folder: str, levels: tuple[str, ...]) -> Iterator[tuple[str, FileInfo]]:
        """Links inside the folder are not followed."""
        is_absent = contextlib.suppress(FileNotFoundError, NotADirectoryError)
        with is_absent, os.scandir(f"{self.root}/{folder}") as listing:
            for child in (child for child in listing if re.fullmatch(levels[0], child.name)):
                if len(levels) > 1 and child.is_dir(follow_symlinks=False):
                    yield from self.walk(f"{folder}/{child.name}", levels[1:])
                elif len(levels) == 1 and child.is_file(follow_symlinks=False):
                    with is_absent:
                        status = child.stat()
                        yield f"{folder}/{child.name}", FileInfo(status.st_size, status.st_mtime)

    def read(self, name: str, limit: int) -> Iterator[bytes]:
        # Non-blocking, so that a pipe in a file's place cannot hang a start.
        descriptor = os.open(path := f"{self.root}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if self._checks_owners and not (trust.is_own(status) or status.st_uid in self._owners):
                # Now, since another user may have made the root after the start looked at it.
                self._owners.add(trust.owner(self.root, Path(path)))
                if status.st_uid not in self._owners:
                    raise FileNotFoundError(errno.ENOENT, "it was replaced just now", path)
            if not stat.S_ISREG(status.st_mode):
                raise DamagedError(f"{name} is not a file")
            with open(descriptor, "rb", closefd=False) as file:
                yield from chunks_of(file)
        finally:
            os.close(descriptor)

    def write(self, name: str, chunks: Iterable[bytes], size: int = 0) -> None:
        """There is no fsync, since checksums catch what a crash tears."""
        self._make_folder(self.root / "tmp")
        partial, path = self.root / "tmp" / temporary.name(), self.root / name
        with temporary.replacing(path, partial, 0o664, self._make_folder) as file:
            file.writelines(chunks)

    def folders(self) -> list[str]:
        return os.listdir(self.root) if self.root.is_dir() else []

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)
        if name.count("/") > 1 and not name.startswith("objects/"):  # a key's folder goes too
            with contextlib.suppress(OSError):
                (self.root / name).parent.rmdir()

    def move(self, name: str, new_name: str) -> None:
        self._make_folder((self.root / new_name).parent)
        os.replace(self.root / name, self.root / new_name)

    def touch(self, name: str) -> None:
        os.utime(self.root / name)

    def try_writing(self) -> None:
        """Raises OSError where the root is read-only or full."""
        self.write(probe := f"tmp/{temporary.name()}", [b"probe"])
        self.delete(probe)

    def lock(
        self, name: str = layout.STORE_LOCK, patience: float = _STORE_PATIENCE, waiting: str = ""
    ) -> contextlib.AbstractContextManager[None]:
        with contextlib.suppress(OSError):
            self._make_folder(self.root / "locks")
        return locks.exclusive(self.root / name, patience, waiting)

    def in_use(self, name: str) -> bool:
        return locks.in_use(self.root / name)

    def is_shared(self, folder: str) -> bool:
        return (self.root / folder).is_symlink()

    def abandoned(self) -> dict[str, FileInfo]:
        folders = (each for each in ("tmp", "locks", "starts") if not self.is_shared(each))
        found = (file for each in folders for file in self.walk(each, layout.patterns(each)))
        return {name: info for name, info in found if temporary.is_abandoned(self.root / name)}

    def holds_only(self, *, shipped: bool) -> bool:
        """Whether it has documents, and all of them are a remote's, or else all a cache's."""
        has_any = False
        for is_shipped in self._forms("entries", "plans"):
            if is_shipped != shipped:
                return False
            has_any = True
        return has_any

    def is_cache(self) -> bool:
        """Whether we have written here. Another program's files may be named like ours."""
        has_lock = os.path.exists(self.root / layout.STORE_LOCK)
        return has_lock or False in self._forms(*layout.RECORD_FOLDERS)

    def why_untrusted(self, *, may_be_open: bool = False) -> str | None:
        """Says why no code must be loaded from here, if none must."""
        for folder in (self.root / name for name in _WITH_CODE):
            try:
                trust.owner(self.root, folder)
                if folder.stat().st_mode & stat.S_IWOTH and not may_be_open:
                    return (
                        f"any user can write to {folder}, and cache entries are code; "
                        "remove that right (chmod o-w) or choose another folder"
                    )
            except trust.Planted as error:
                return str(error)
            except OSError:
                continue  # it is yet to be made, and each file is checked when it is read
        return None

    def why_no_cache(self) -> str | None:
        if not self.holds_only(shipped=True):
            return None
        return (
            f"{self.root} is a remote or an unpacked bundle, and no cache folder; "
            "choose another folder, and `pull` or `import` into that"
        )

    def why_unusable(self) -> str | None:
        """Says why this folder cannot serve as a cache's root or layer, if it cannot."""
        return self.why_untrusted() or self.why_no_cache()

    def _forms(self, *folders: str) -> Iterator[bool]:
        """Yields, for each document, whether it is shipped."""
        for folder in folders:
            with contextlib.suppress(OSError):
                for name, _ in self.walk(folder, layout.patterns(folder)):
                    with contextlib.suppress(OSError, DamagedError):
                        head = next(self.read(name, document.HEAD_BYTES), b"")
                        if (is_shipped := document.is_shipped(head)) is not None:
                            yield is_shipped

    def _make_folder(self, folder: Path) -> None:
        """No folder is writable by all, whatever the umask."""
        if folder != self.root:
            self._make_folder(folder.parent)
        folder.mkdir(mode=0o775, parents=True, exist_ok=True)
