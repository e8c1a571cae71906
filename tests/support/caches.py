"""Small entries made without a model, and a cache's files as a value."""

import os
import time

from graph_backend.cache.key import GraphKey, digest
from graph_backend.cache.kinds.graph import CallingConvention, GraphFiles, GraphRecord
from graph_backend.cache.layered import Cache
from graph_backend.cache.record import Entry, blobs_of


def entry(name, pieces=(b"piece",), model="model"):
    key, files = GraphKey({"name": str(name)}), {"program.py": f"# {name}".encode()}
    files |= {f"piece_{number}/graph.py": piece for number, piece in enumerate(pieces)}
    record = GraphRecord(
        id=key.entry_id({}),
        key=key.digest,
        model=model,
        batch_size=1,
        compiler="fx",
        created=1.0,
        compile_seconds=2.0,
        ingredients=key.ingredients,
        calling=CallingConvention(
            weights=[], written_inputs=[], written_attributes=[], precision="", output_form=""
        ),
        files=blobs_of(files),
        uses={f"piece_{number}": digest(piece) for number, piece in enumerate(pieces)},
    )
    return GraphFiles(record, files)


def publish(root, name, days_old=0, **details):
    made = entry(name, **details)
    record = Cache(root).publish(made.record, made.files).record
    age(root / record.name, days_old)
    return record


def load(cache, name):
    """What a start gets for the entry of this name: its record and files, or None."""
    for stored in cache.find(GraphRecord, GraphKey({"name": str(name)}).digest):
        if files := cache.load(stored):
            return GraphFiles(stored.record, files)
    return None


def age(path, days):
    for each in (path, *path.rglob("*")):
        os.utime(each, (time.time() - days * 86400,) * 2)


def files(root, *folders):
    found = (path for folder in folders or ("",) for path in (root / folder).rglob("*"))
    return {str(path.relative_to(root)): path.read_bytes() for path in found if path.is_file()}


def stored(root, kind=Entry):
    """The root's records of a kind, each with a `.record` and `.files()`."""
    return Cache(root).root.survey(kind.folder).of(kind)


def rewrite(root, change, subkind=None):
    """Replaces each file by `change(its name, its content)`, with checksums to match."""
    for each in (e for e in stored(root) if subkind in (None, e.record.subkind)):
        new = {name: change(name, content) for name, content in each.files().items()}
        old = each.record.files
        blobs = {n: type(old[n])(**dict(blob)) for n, blob in blobs_of(new).items()}
        blobs = {n: old[n] if old[n].digest == blob.digest else blob for n, blob in blobs.items()}
        Cache(root).publish(each.record.model_copy(update={"files": blobs}), new)


def rewrite_pieces(root, change):
    rewrite(root, lambda name, content: change(content) if name.endswith("/graph.py") else content)
