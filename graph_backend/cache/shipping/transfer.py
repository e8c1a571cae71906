"""Sending a cache's entries to a bundle or a remote, and back. Nothing that is moved is run."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from graph_backend._errors import (
    CacheError,
    DamagedError,
    NewerFormatError,
    UnknownFormatError,
    UntrustedError,
)
from graph_backend._log import warn_once
from graph_backend.cache import inventory, locks, temporary
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.document import MAX_DOCUMENT_BYTES, is_local, is_shipped
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout, checked, is_ours
from graph_backend.cache.manifest import AnyManifest, Blob
from graph_backend.cache.shipping.signing import (
    DECODERS,
    Shipped,
    SignedDocument,
    name_of,
    object_name,
)

FAULTS = (DamagedError, UnknownFormatError, UntrustedError)


class Storage(Protocol):
    """Signed documents and objects, named as in a cache."""

    def sizes(self, folder: str) -> Mapping[str, int]: ...
    def read(self, name: str) -> Iterator[bytes]: ...
    def vouches_for(self, name: str, content: Iterable[bytes]) -> bool: ...
    def write(self, name: str, content: bytes) -> None: ...
    def write_file(self, name: str, path: Path) -> None: ...


@dataclass
class Moved:
    entries: int = 0
    plans: int = 0
    present: int = 0  # entries that the other side had already
    bytes: int = 0
    refused: list[str] = field(default_factory=list)


def send(layout: Layout, storage: Storage, key: bytes | None, model: str | None) -> Moved:
    """Objects go before the manifest that names them, so an interruption leaves nothing broken."""
    found = inventory.survey(layout)
    moved = Moved(refused=[*found.damaged.values(), *found.newer.values()])
    manifests = [each.manifest for each in found.entries if model in (None, each.manifest.model)]
    if not manifests:
        whose = f" of {model}" if model else ""
        raise CacheError(f"{layout.root} has no entry{whose}; `graph-cache list` shows what it has")
    sender = _Sender(layout, storage, key, moved)
    wanted = {plan for manifest in manifests for plan in manifest.kv_plans}
    for plan in inventory.plans(layout):
        if plan.id in wanted:
            with _noting(name_of(plan), moved):
                moved.plans += sender.send(plan)
    sent = set()
    for manifest in manifests:
        with _noting(name_of(manifest), moved):
            was_needed = sender.send(manifest)
            moved.entries += was_needed
            moved.present += not was_needed
            sent.add(manifest.id)
    records, _ = inventory.direct_records(layout)
    for record in records.values():
        if sent.issuperset(record.entries) and not record.obstacle:
            with _noting(name_of(record), moved):
                sender.send(record)
    return moved


class _Sender:
    """Sends what the other side lacks, or holds in a damaged form."""

    def __init__(self, layout: Layout, storage: Storage, key: bytes | None, moved: Moved) -> None:
        self._layout, self._storage, self._key, self._moved = layout, storage, key, moved
        folders = ("objects", *DECODERS)
        self._sizes = {n: size for folder in folders for n, size in storage.sizes(folder).items()}
        self._is_sound: dict[str, bool] = {}  # of each object there, by digest
        self._refuse_a_cache_root()

    def send(self, document: Shipped) -> bool:
        """Returns whether anything had to be sent."""
        name, blobs = name_of(document), _blobs(document)
        try:
            there = self._document(name)
        except NewerFormatError as error:
            warn_once(f"leaving {name} alone on the remote: {error}")
            return False
        if there and all(map(self._holds, _blobs(there).values())):
            return False
        objects = {each: self._layout.stream_blob(blob) for each, blob in blobs.items()}
        signed = SignedDocument.of(document, objects, self._key)  # finds damage before any is sent
        for blob in blobs.values():
            if not self._holds(blob):
                self._storage.write_file(object_name(blob.digest), self._layout.blob(blob.digest))
                self._is_sound[blob.digest] = True
                self._moved.bytes += blob.size
        if not there or _blobs(there) != blobs:  # otherwise it stays, with its signature
            self._storage.write(name, content := signed.encode())
            self._moved.bytes += len(content)
        return True

    def _document(self, name: str) -> Shipped | None:
        with contextlib.suppress(DamagedError, UntrustedError):
            if name in self._sizes:
                return unpack(self._storage, name, self._key)[1]
        return None

    def _holds(self, blob: Blob) -> bool:
        if blob.digest not in self._is_sound:
            name = object_name(blob.digest)
            fits = self._sizes.get(name) == blob.size
            self._is_sound[blob.digest] = fits and self._matches(name, blob)
        return self._is_sound[blob.digest]

    def _matches(self, name: str, blob: Blob) -> bool:
        """An object is read back only if the storage has no checksum that shows it sound."""
        with contextlib.suppress(DamagedError):
            if self._storage.vouches_for(name, self._layout.stream_blob(blob)):
                return True
        with contextlib.suppress(DamagedError):
            drain(checked(self._storage.read(name), blob, name))
            return True
        return False

    def _refuse_a_cache_root(self) -> None:
        """The default root is named like a remote's folder, so its parent looks like a remote."""
        has_local = False
        for name in (name for name in self._sizes if name.endswith(".json") and is_ours(name)):
            with contextlib.suppress(DamagedError):
                data = read_document(self._storage, name)
                if is_shipped(data):
                    return
                has_local |= is_local(data)
        if has_local:
            raise CacheError(
                "the folder ascend-graph there is a cache folder, and no remote; push elsewhere"
            )


def _blobs(document: Shipped) -> Mapping[str, Blob]:
    return {} if isinstance(document, KVPlan) else document.blobs


def receive(layout: Layout, storage: Storage, key: bytes | None, model: str | None) -> Moved:
    temporary.remove_abandoned(layout.files("tmp"))
    moved = Moved()
    plans: set[str] = set()
    entries: set[str] = set()

    def check_present(signed: SignedDocument, blobs: Mapping[str, Blob]) -> None:
        for blob in blobs.values():
            if layout.has_blob(blob):
                drain(signed.checked(blob, layout.stream_blob(blob)))
            else:
                moved.bytes += blob.size

    for name in document_names(storage, "entries"):
        with _noting(name, moved):
            signed, manifest = unpack(storage, name, key)
            if not isinstance(manifest, AnyManifest) or model not in (None, manifest.model):
                continue
            plans.update(manifest.kv_plans)
            if _has(layout, manifest):
                moved.present += 1
            else:
                with locks.for_writing(layout):
                    check_present(signed, manifest.blobs)
                    layout.write_manifest(manifest, partial(fetch, storage, signed))
                moved.entries += 1
            entries.add(manifest.id)
    for name in document_names(storage, "direct"):
        with _noting(name, moved):
            signed, record = unpack(storage, name, key)
            if not isinstance(record, DirectRecord) or not entries.issuperset(record.entries):
                continue
            if not _has(layout, record):
                with locks.for_writing(layout):
                    check_present(signed, record.blobs)
                    layout.write_record(record, partial(fetch, storage, signed))
    known = {plan.id for plan in inventory.plans(layout)}
    for name in document_names(storage, "plans"):
        with _noting(name, moved):
            _, plan = unpack(storage, name, key)
            if isinstance(plan, KVPlan) and plan.id in plans - known:
                with locks.for_writing(layout):
                    layout.write(layout.plan(plan.scope, plan.id), plan.encode())
                moved.plans += 1
    return moved


def document_names(storage: Storage, folder: str) -> list[str]:
    return sorted(filter(is_ours, storage.sizes(folder)))


def unpack(storage: Storage, name: str, key: bytes | None) -> tuple[SignedDocument, Shipped]:
    signed = SignedDocument.decode(read_document(storage, name))
    return signed, signed.opened(name, key)


def read_document(storage: Storage, name: str) -> bytes:
    data = b""
    for chunk in storage.read(name):
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            break
    return data


def fetch(storage: Storage, signed: SignedDocument, blob: Blob) -> Iterator[bytes]:
    return signed.checked(blob, storage.read(object_name(blob.digest)))


def drain(chunks: Iterator[bytes]) -> None:
    """For the check at their end."""
    for _ in chunks:
        pass


def _has(layout: Layout, document: AnyManifest | DirectRecord) -> bool:
    read = layout.read_record if isinstance(document, DirectRecord) else layout.read_manifest
    try:
        stored = read(layout.root / name_of(document))
    except (FileNotFoundError, DamagedError):
        return False
    if isinstance(stored, DirectRecord) and stored.obstacle:
        return False
    return all(map(layout.has_blob, stored.blobs.values()))


@contextlib.contextmanager
def _noting(name: str, moved: Moved) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        moved.refused.append(f"{name}: {error}")
