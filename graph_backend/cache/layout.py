"""The names that are ours in a store. Any other file is never read or removed."""

import re

from graph_backend.cache.key import DIGEST_PATTERN
from graph_backend.cache.kinds import KINDS
from graph_backend.cache.record import Entry

JSON = rf"{DIGEST_PATTERN}\.json"
# Entries come last, so a listing that has a plan or a direct start also has the entries for it.
RECORD_FOLDERS = (*sorted({kind.folder for kind in KINDS} - {Entry.folder}), Entry.folder)
SHIPPED_FOLDERS = tuple(dict.fromkeys(kind.folder for kind in KINDS if not kind.is_one_per_key))
STORE_LOCK = "locks/store.lock"
_PATTERNS = {
    **{kind.folder: (JSON,) if kind.is_one_per_key else (DIGEST_PATTERN, JSON) for kind in KINDS},
    "objects": ("[0-9a-f]{2}", DIGEST_PATTERN),
    "damaged": (JSON,),
    "locks": (rf"{DIGEST_PATTERN}\.lock",),
    "starts": (rf"{DIGEST_PATTERN}\.log",),
    "tmp": (rf"{DIGEST_PATTERN}\.tmp",),
}


def patterns(folder: str) -> tuple[str, ...]:
    """Returns the pattern of our names below a folder, level by level."""
    top, *below = folder.split("/")
    return _PATTERNS.get(top, ())[len(below) :]


def fits(path: str, levels: tuple[str, ...]) -> bool:
    parts = path.split("/")
    return len(parts) == len(levels) and all(map(re.fullmatch, levels, parts))


def is_ours(name: str, *, as_folder: bool = False) -> bool:
    top, _, below = name.partition("/")
    levels = patterns(top)
    if as_folder:
        return bool(levels) and (not below or fits(below, levels[:-1]))
    return fits(below, levels)


def id_of(name: str) -> str:
    """Returns the id of a record, or the digest of an object."""
    return name.rpartition("/")[2].removesuffix(".json")
