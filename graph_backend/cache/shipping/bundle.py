"""A bundle: entries and their files in one zip file. No name in it is ever used as a path."""

import contextlib
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from graph_backend._errors import CacheError, DamagedError
from graph_backend.cache import temporary
from graph_backend.cache.document import MAX_DOCUMENT_BYTES, Document
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout, chunks_of, is_ours
from graph_backend.cache.shipping import transfer
from graph_backend.cache.shipping.signing import DECODERS, object_name

MAX_BYTES = 256 * 2**30
MAX_FILES = 1_000_000
MAX_EXPANSION = 100  # we store files as they are, but people zip them again
_INDEX = "bundle.json"
_TEMPORARY = ".ascend-graph-"
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


class Index(Document):
    """The names of the documents, so that a lost one is noticed."""

    parcels: list[str]


class _Zip:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def sizes(self, folder: str) -> Mapping[str, int]:
        members = self._archive.infolist()
        return {m.filename: m.file_size for m in members if m.filename.startswith(f"{folder}/")}

    def read(self, name: str) -> Iterator[bytes]:
        try:
            with self._archive.open(name) as member:
                yield from chunks_of(member)
        except KeyError as error:
            raise DamagedError(f"{name} is missing") from error

    def vouches_for(self, name: str, content: Iterable[bytes]) -> bool:
        return False

    def write(self, name: str, content: bytes) -> None:
        self._archive.writestr(zipfile.ZipInfo(name), content)

    def write_file(self, name: str, path: Path) -> None:
        member = zipfile.ZipInfo(name)
        member.file_size = path.stat().st_size
        with path.open("rb") as source, self._archive.open(member, "w") as target:
            shutil.copyfileobj(source, target)

    def documents(self) -> list[str]:
        return [name for folder in DECODERS for name in transfer.document_names(self, folder)]


def export(layout: Layout, path: Path, key: bytes | None, model: str | None) -> transfer.Moved:
    target = Path(os.path.realpath(path))  # a link or a device is not ours to replace
    if (path.exists() and not path.is_file()) or not target.parent.is_dir():
        raise CacheError(f"cannot write the bundle {path}; name a file in a folder that exists")
    temporary.remove_abandoned(target.parent.glob(f"{_TEMPORARY}{'[0-9a-f]' * 32}.tmp"))
    partial = target.with_name(_TEMPORARY + temporary.name())
    with temporary.replacing(target, partial, 0o666) as file, zipfile.ZipFile(file, "w") as archive:
        moved = transfer.send(layout, storage := _Zip(archive), key, model)
        storage.write(_INDEX, Index(parcels=storage.documents()).encode())
    return moved


def import_(layout: Layout, path: Path, key: bytes | None, model: str | None) -> transfer.Moved:
    """Checks the whole bundle before anything is written."""
    with path.open("rb") as file:
        with _refusing(path):
            archive = zipfile.ZipFile(file)
            _check_members(archive.infolist(), os.fstat(file.fileno()).st_size)
            _check_contents(_Zip(archive), key)
        return transfer.receive(layout, _Zip(archive), key, model)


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
        if member.is_dir() and is_ours(name.rstrip("/"), as_folder=True):
            continue
        is_known = name == _INDEX or (is_ours(name) and name.startswith((*DECODERS, "objects")))
        if not is_known or kind not in (0, stat.S_IFREG):
            raise DamagedError(f"it holds {name!r:.80}, which is no file of a bundle")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DamagedError("it is compressed with a method other than deflate")


def _check_contents(storage: _Zip, key: bytes | None) -> None:
    if Index.decode(transfer.read_document(storage, _INDEX)).parcels != storage.documents():
        raise DamagedError(f"its entries are not those that {_INDEX} lists")
    unused = set(filter(is_ours, storage.sizes("objects")))
    for name in storage.documents():
        signed, document = transfer.unpack(storage, name, key)
        for blob in () if isinstance(document, KVPlan) else document.blobs.values():
            transfer.drain(transfer.fetch(storage, signed, blob))
            unused.discard(object_name(blob.digest))
    if unused:
        raise DamagedError(f"it holds {min(unused)}, which no entry needs")


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    refused = f"the bundle {path} was refused, and nothing was written"
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{refused}: {error}; export it again") from error
    except transfer.FAULTS as error:
        raise type(error)(f"{refused}: {error}") from error
    except (*_BAD_ZIP, OSError, NotImplementedError) as error:
        raise DamagedError(
            f"{refused}: it is no whole zip file ({error}); copy it again"
        ) from error
