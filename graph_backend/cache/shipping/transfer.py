"""Sending a cache's entries to a bundle or a remote, and back. Nothing that is moved is run."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from graph_backend._errors import CacheError, DamagedError, NewerFormatError, UntrustedError
from graph_backend.cache import inventory, locks
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.document import MAX_DOCUMENT_BYTES
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout, is_ours
from graph_backend.cache.manifest import AnyManifest, Blob
from graph_backend.cache.shipping.signing import (
    DECODERS,
    Shipped,
    SignedDocument,
    name_of,
    object_name,
)

FAULTS = (DamagedError, NewerFormatError, UntrustedError)


class Storage(Protocol):
    """Signed documents and objects, named as in a cache."""

    def sizes(self, folder: str) -> Mapping[str, int]: ...
    def read(self, name: str) -> Iterator[bytes]: ...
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
    there = {
        n: size for folder in ("objects", *DECODERS) for n, size in storage.sizes(folder).items()
    }

    def put(name: str, content: bytes) -> None:
        storage.write(name, content)
        there[name] = len(content)
        moved.bytes += len(content)

    def is_there(name: str) -> bool:
        try:
            if name not in there:
                return False
            _, document = unpack(storage, name, key)
        except NewerFormatError:
            return True
        except FAULTS:
            return False
        blobs = () if isinstance(document, KVPlan) else document.blobs.items()
        return all(there.get(object_name(n)) == b.size for n, b in blobs)

    def put_with_objects(document: AnyManifest | DirectRecord) -> None:
        objects = {name: layout.stream_blob(blob) for name, blob in document.blobs.items()}
        signed = SignedDocument.of(document, objects, key)  # finds damage before any is sent
        for name, blob in document.blobs.items():
            if there.get(object_name(name)) != blob.size:
                storage.write_file(object_name(name), layout.blob(name))
                there[object_name(name)] = blob.size
                moved.bytes += blob.size
        put(name_of(document), signed.encode())

    wanted = {plan for manifest in manifests for plan in manifest.kv_plans}
    for plan in inventory.plans(layout):
        if plan.id in wanted and not is_there(name_of(plan)):
            put(name_of(plan), SignedDocument.of(plan, {}, key).encode())
            moved.plans += 1
    for manifest in manifests:
        if is_there(name_of(manifest)):
            moved.present += 1
            continue
        with _noting(name_of(manifest), moved):
            put_with_objects(manifest)
            moved.entries += 1
    sent = {manifest.id for manifest in manifests if name_of(manifest) in there}
    records, _ = inventory.direct_records(layout)
    for record in records.values():
        if sent.issuperset(record.entries) and not (record.obstacle or is_there(name_of(record))):
            with _noting(name_of(record), moved):
                put_with_objects(record)
    return moved


def receive(layout: Layout, storage: Storage, key: bytes | None, model: str | None) -> Moved:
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
