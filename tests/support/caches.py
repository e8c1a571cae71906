"""Small entries made without a model, and a cache's files as a value."""

import os
import time

from graph_backend.cache.key import GraphKey, digest
from graph_backend.cache.manifest import Blob, CallingConvention, Entry, Manifest, PieceRecord
from graph_backend.cache.store import GraphStore


def entry(name, pieces=(b"piece",), model="model", kv_plan=None):
    key, program = GraphKey({"name": str(name)}), f"# {name}".encode()
    manifest = Manifest(
        id=key.entry_id({}),
        key=key.digest,
        model=model,
        batch_size=1,
        compiler="fx",
        created=1.0,
        compile_seconds=2.0,
        kv_plan=kv_plan,
        ingredients=key.ingredients,
        reads={},
        calling=CallingConvention(
            weights=[], written_inputs=[], written_attributes=[], precision="", output_form=""
        ),
        program=Blob.of(program),
        pieces=[PieceRecord.of(digest(piece), {"graph.py": piece}) for piece in pieces],
    )
    return Entry(manifest, {digest(content): content for content in (program, *pieces)})


def publish(root, name, days_old=0, **details):
    store = GraphStore(root)
    manifest = store.publish(entry(name, **details)).manifest
    when = time.time() - days_old * 86400
    os.utime(store.layout.manifest(manifest.key, manifest.id), (when, when))
    return manifest


def files(root, *folders):
    found = (path for folder in folders or ("",) for path in (root / folder).rglob("*"))
    return {str(path.relative_to(root)): path.read_bytes() for path in found if path.is_file()}


def rewrite_pieces(root, change):
    """Alters every piece's source, with checksums to match."""
    layout = GraphStore(root).layout
    for path in layout.files("entries"):
        old = layout.read_entry(layout.read_manifest(path))
        sources = {p.key: change(old.files(p)["graph.py"]) for p in old.manifest.pieces}
        pieces = [PieceRecord.of(key, {"graph.py": source}) for key, source in sources.items()]
        contents = {**old.contents, **{digest(source): source for source in sources.values()}}
        layout.write_entry(Entry(old.manifest.model_copy(update={"pieces": pieces}), contents))
