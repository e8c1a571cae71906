"""Key ingredients for software that has no version to be known by."""

import functools
import os
import uuid
from collections.abc import Iterator

import xxhash

# A package may lie beside a checkpoint, or write a log. Neither is part of its code.
_NO_CODE = (".safetensors", ".gguf", ".pt", ".pth", ".ckpt", ".bin", ".log", ".lock")
_CHUNK_BYTES = 2**20


def this_start() -> dict[str, str]:
    """Returns an ingredient that no other start has, so that an unknown toolchain never hits."""
    return {"unidentified toolchain": _token(os.getpid())}


@functools.cache
def _token(process: int) -> str:
    """A forked process may load other libraries than its parent, so it gets its own."""
    return uuid.uuid4().hex


def content_digest(place: str) -> str:
    """Hashes a file, or the names and contents of a folder's files, but not its location."""
    hashed = xxhash.xxh3_128()
    for path in [place] if os.path.isfile(place) else sorted(_files(place)):
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            hashed.update(b"%s\0%d\0" % (os.fsencode(path.removeprefix(place)), size))
            while chunk := file.read(min(size, _CHUNK_BYTES)):
                hashed.update(chunk)
    return hashed.hexdigest()


def _files(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links are followed, as an import follows them, unless they lead in a circle."""
    real = os.path.realpath(folder)
    if real in above or not os.path.isdir(real):
        return
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            yield from _files(entry.path, (*above, real))
        elif entry.is_file() and not entry.name.endswith(_NO_CODE):
            yield entry.path
