"""A bundle: a store in one zip file. No name in it is ever used as a path."""

import contextlib
import os
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from graph_backend._errors import CacheError, DamagedError
from graph_backend.cache import layout
from graph_backend.cache.document import MAX_DOCUMENT_BYTES, Document
from graph_backend.cache.storage import temporary
from graph_backend.cache.storage.base import FileInfo, Storage, chunks_of
from graph_backend.cache.store import FAULTS, Store

MAX_BYTES = 256 * 2**30
MAX_FILES = 1_000_000
MAX_EXPANSION = 100  # we store files as they are, but people zip them again
_INDEX = "bundle.json"
_FOLDERS = ("objects", *layout.SHIPPED_FOLDERS)
_TEMPORARY = ".ascend-graph-"
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


class Index(Document):
    """The names of the records, so that a lost one is noticed."""

    parcels: list[str]


class _Zip(Storage):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def walk(self, folder: str, levels: tuple[str, ...]) -> Iterator[tuple[str, FileInfo]]:
        for member in self._archive.infolist():
            if layout.fits(member.filename, (*folder.split("/"), *levels)):
                yield member.filename, FileInfo(member.file_size)

    def read(self, name: str, limit: int) -> Iterator[bytes]:
        try:
            with self._archive.open(name) as member:
                yield from chunks_of(member)
        except KeyError as error:
            raise DamagedError(f"{name} is missing") from error

    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        member = zipfile.ZipInfo(name)
        member.file_size = size
        with self._archive.open(member, "w") as file:
            file.writelines(chunks)


@contextlib.contextmanager
def writing(path: Path, signing_key: bytes | None) -> Iterator[Store]:
    """Yields an empty store. It replaces the file at the end, unless the block raises."""
    target = Path(os.path.realpath(path))  # a link or a device is not ours to replace
    if (path.exists() and not path.is_file()) or not target.parent.is_dir():
        raise CacheError(f"cannot write the bundle {path}; name a file in a folder that exists")
    temporary.remove_abandoned(target.parent.glob(f"{_TEMPORARY}{'[0-9a-f]' * 32}.tmp"))
    partial = target.with_name(_TEMPORARY + temporary.name())
    with temporary.replacing(target, partial, 0o666) as file, zipfile.ZipFile(file, "w") as archive:
        yield (store := Store(_Zip(archive), signing_key))
        index = Index(parcels=list(store.names(*layout.SHIPPED_FOLDERS))).encode()
        store.storage.write(_INDEX, [index], len(index))


@contextlib.contextmanager
def reading(path: Path, signing_key: bytes | None) -> Iterator[Store]:
    """Yields the bundle once all of it has been checked."""
    with path.open("rb") as file:
        with _refusing(path):
            archive = zipfile.ZipFile(file)
            _check_members(archive.infolist(), os.fstat(file.fileno()).st_size)
            _check_contents(store := Store(_Zip(archive), signing_key))
        yield store


def _check_members(members: list[zipfile.ZipInfo], size: int) -> None:
    if len(members) > MAX_FILES:
        raise DamagedError(f"it has more than {MAX_FILES} files")
    limit = min(MAX_BYTES, max(MAX_EXPANSION * size, MAX_DOCUMENT_BYTES))
    if (expanded := sum(member.file_size for member in members)) > limit:
        raise DamagedError(f"it expands to {expanded} bytes, over the limit of {limit}")
    if len({member.filename for member in members}) < len(members):
        raise DamagedError("it has two files of one name")
    for member in members:
        name, kind = member.filename, stat.S_IFMT(member.external_attr >> 16)
        if member.is_dir() and layout.is_ours(name.rstrip("/"), as_folder=True):
            continue
        is_known = name == _INDEX or (layout.is_ours(name) and name.startswith(_FOLDERS))
        if not is_known or kind not in (0, stat.S_IFREG):
            raise DamagedError(f"it holds {name!r:.80}, which is no file of a bundle")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DamagedError("it is compressed with a method other than deflate")


def _check_contents(store: Store) -> None:
    names = store.names(*layout.SHIPPED_FOLDERS)
    if sorted(Index.decode(store.read_document(_INDEX)).parcels) != sorted(names):
        raise DamagedError(f"its entries are not those that {_INDEX} lists")
    store.check(listing := store.read_all(names))
    for fault in listing.faults.values():
        raise fault
    needed = {blob.name for each in listing.records for blob in each.record.blobs}
    if unused := store.names("objects").keys() - needed:
        raise DamagedError(f"it holds {min(unused)}, which no entry needs")


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    refused = f"the bundle {path} was refused, and nothing was written"
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{refused}: {error}; export it again") from error
    except FAULTS as error:
        raise type(error)(f"{refused}: {error}") from error
    except (*_BAD_ZIP, OSError, NotImplementedError) as error:
        raise DamagedError(
            f"{refused}: it is no whole zip file ({error}); copy it again"
        ) from error
