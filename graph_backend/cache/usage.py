"""How much each model's entries have been used. Nothing depends on these counts."""

import contextlib

from pydantic import NonNegativeFloat, NonNegativeInt

from graph_backend._errors import CacheError, DamagedError
from graph_backend.cache import harmless, locks
from graph_backend.cache.document import Document
from graph_backend.cache.key import digest
from graph_backend.cache.layout import Layout


class Usage(Document):
    hits: NonNegativeInt = 0
    misses: NonNegativeInt = 0
    seconds_saved: NonNegativeFloat = 0


def read(layout: Layout, model: str) -> Usage:
    try:
        return layout.read_document(layout.usage(model), Usage)
    except (OSError, CacheError):
        return Usage()


def add(layout: Layout, model: str, more: Usage) -> None:
    """Gives up without a word where the cache is read-only, full or busy."""
    model = harmless.label(model)  # as the entries have it
    lock = layout.build_lock(digest("usage"))
    with contextlib.suppress(OSError, CacheError), locks.exclusive(layout, lock, 1, quiet=True):
        so_far = Usage()
        with contextlib.suppress(FileNotFoundError, DamagedError):
            so_far = layout.read_document(layout.usage(model), Usage)
        totals = {name: value + getattr(more, name) for name, value in so_far.model_dump().items()}
        layout.write(layout.usage(model), Usage(**totals).encode())
