"""Pauses Python's garbage collector, for work that makes many objects and frees none."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                # This makes all objects old at once. Growing old would take two passes over them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Young garbage is still freed. With transformers loaded, a full pass takes half a second."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 50_000), before[1], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*before)
