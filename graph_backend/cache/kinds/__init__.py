"""The kinds of record. A new one is a file here, and a line in `KINDS`."""

import re

from graph_backend.cache import document, old_formats
from graph_backend.cache.kinds.alias import Alias
from graph_backend.cache.kinds.direct_start import DirectRecord
from graph_backend.cache.kinds.folder import FolderRecord
from graph_backend.cache.kinds.graph import GraphRecord, PieceRecord
from graph_backend.cache.kinds.kernels import KernelsRecord
from graph_backend.cache.kinds.kv_plan import KVPlan
from graph_backend.cache.kinds.usage import Usage
from graph_backend.cache.record import Entry, Record

KINDS: tuple[type[Record], ...] = (
    GraphRecord,
    PieceRecord,
    FolderRecord,
    KernelsRecord,
    KVPlan,
    DirectRecord,
    Alias,
    Usage,
)
_BY_NAME = {kind.model_fields["kind"].default: kind for kind in KINDS}
_KIND = re.compile(rb'[^,]*,[^,]*,"kind":"(\w+)"')  # it follows the checksum


def decode(name: str, data: bytes) -> Record:
    """Reads the document that is stored under `name`, in any format version."""
    fields = old_formats.upgraded(name, data, document.checked_version(data))
    found = _KIND.match(fields)
    kind = _BY_NAME.get(found[1].decode(), Entry) if found else Entry
    if not name.startswith(f"{kind.folder}/"):
        raise document.misplaced(data)
    return kind.parse(fields)
