"""A survey of the entries under a root."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from graph_backend._errors import CacheError, DamagedError, UnknownFormatError
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.document import Document
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout
from graph_backend.cache.manifest import AnyManifest, Blob, PieceRecord


@dataclass(frozen=True)
class Listed:
    path: Path
    manifest: AnyManifest
    manifest_bytes: int
    last_used: float

    @property
    def bytes(self) -> int:
        """Counts the files that it shares with other entries too."""
        return bytes_of([self])


def bytes_of(entries: list[Listed]) -> int:
    shared = {name: blob.size for entry in entries for name, blob in entry.manifest.blobs.items()}
    return sum(entry.manifest_bytes for entry in entries) + sum(shared.values())


@dataclass
class Inventory:
    """`damaged` and `newer` give the reason for each manifest that cannot be used.

    `newer` has all that are whole and that this release does not understand.
    """

    entries: list[Listed] = field(default_factory=list)
    damaged: dict[Path, str] = field(default_factory=dict)
    newer: dict[Path, str] = field(default_factory=dict)


def survey(layout: Layout, *, check_files: bool = False) -> Inventory:
    """Read every manifest, and with `check_files` every file that one names."""
    inventory = Inventory()
    sound: set[Blob] = set()
    for path in layout.files("entries"):
        try:
            listed = _listed(layout, path)
            for blob in set(listed.manifest.blobs.values()) - sound if check_files else ():
                layout.check_blob(blob)
                sound.add(blob)
            inventory.entries.append(listed)
        except FileNotFoundError:
            continue  # pruned just now
        except UnknownFormatError as error:
            inventory.newer[path] = str(error)
        except DamagedError as error:
            if path.exists():
                inventory.damaged[path] = str(error)
    return inventory


def plans(layout: Layout) -> list[KVPlan]:
    found = []
    for path in layout.files("plans"):
        with contextlib.suppress(FileNotFoundError, CacheError):
            found.append(layout.read_document(path, KVPlan))
    return found


def direct_records(
    layout: Layout, *, check_files: bool = False
) -> tuple[dict[Path, DirectRecord], dict[Path, CacheError]]:
    """Those that can be read, and the fault of each other one."""
    records, faults = {}, {}
    for path in layout.files("direct"):
        try:
            record = layout.read_record(path)
            for blob in record.blobs.values() if check_files else ():
                layout.check_blob(blob)
            records[path] = record
        except FileNotFoundError:
            continue
        except CacheError as error:
            if path.exists():
                faults[path] = error
    return records, faults


def other_faults(layout: Layout) -> dict[Path, CacheError]:
    """Plans and piece records that are damaged, or of a newer format."""
    faults = {}
    kinds: dict[str, type[Document]] = {"pieces": PieceRecord, "plans": KVPlan}
    for folder, kind in kinds.items():
        for path in layout.files(folder):
            try:
                layout.read_document(path, kind)
            except FileNotFoundError:
                continue
            except CacheError as error:
                faults[path] = error
    return faults


def find(layout: Layout, prefix: str) -> Listed:
    """The entry whose id starts with `prefix`."""
    paths = [path for path in layout.files("entries") if path.stem.startswith(prefix.lower())]
    if len(paths) > 1:
        raise CacheError(f"{len(paths)} entries start with {prefix!r}; give more of the id")
    with contextlib.suppress(IndexError, FileNotFoundError):
        return _listed(layout, paths[0])
    raise CacheError(f"no entry {prefix!r} in {layout.root}; `graph-cache list` shows the ids")


def _listed(layout: Layout, path: Path) -> Listed:
    status = path.stat()
    return Listed(path, layout.read_manifest(path), status.st_size, status.st_mtime)
