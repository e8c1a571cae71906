"""The files of a checkpoint that loading it may read, and their digests."""

import json
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from graph_backend.cache.key import digest, digest_json
from graph_backend.runner.start import NotDirectError
from graph_backend.settings import from_variable

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = (
    *("*config*.json", "*token*.json", "*vocab*", "*merges*", "tekken*.json", "bpe.codes"),
    *("*.jinja", "chat_template*", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "emoji.json"),
)
_TEMPLATES = "additional_chat_templates"
_PART_BYTES = 64 * 2**20  # of a file, for one thread to hash


class CheckpointFiles:
    """As they were when this was made. Reads none of them until `digests`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        names = [path.name for path in folder.iterdir() if path.is_file()]
        small = [name for name in names if any(fnmatchcase(name, each) for each in _SMALL_FILES)]
        small += [f"{_TEMPLATES}/{path.name}" for path in folder.glob(f"{_TEMPLATES}/*.jinja")]
        self.weights = [_WEIGHTS] if _WEIGHTS in names else []
        if _INDEX in names and not self.weights:
            small.append(_INDEX)
            shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
            self.weights = sorted(set(shards).intersection(names))
        self.stamps = {name: _stamp(folder / name) for name in sorted({*small, *self.weights})}
        self._digests: dict[str, str] = {}

    def digests(self) -> dict[str, str]:
        """Of their whole content: a size and a time would miss weights written in place."""
        if not self._digests:
            parts = [
                (name, start)
                for name, (size, *_) in self.stamps.items()
                for start in range(0, size, _PART_BYTES)
            ]
            hashed: dict[str, list[str]] = {name: [] for name in self.stamps}
            with ThreadPoolExecutor(from_variable("max_jobs")) as pool:
                for (name, _), part in zip(parts, pool.map(self._hash, parts), strict=True):
                    hashed[name].append(part)
            self._digests = {name: digest_json(each) for name, each in hashed.items()}
        return self._digests

    def require_unchanged(self) -> None:
        for name, stamp in self.stamps.items():
            if _stamp(self.folder / name) != stamp:
                raise NotDirectError(f"{name} changed during the start")

    def _hash(self, part: tuple[str, int]) -> str:
        name, start = part
        length = min(_PART_BYTES, self.stamps[name][0] - start)
        with (
            open(self.folder / name, "rb") as file,
            mmap.mmap(file.fileno(), length, offset=start, access=mmap.ACCESS_READ) as mapped,
            memoryview(mapped) as content,
        ):
            return digest(content)


def _stamp(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
