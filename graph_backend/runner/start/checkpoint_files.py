"""The files of a checkpoint that loading it may read, their digests, and whether they change."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from graph_backend.cache.explain import ABSENT
from graph_backend.cache.key import digest
from graph_backend.runner.start.location import ADAPTER_CONFIG
from graph_backend.runner.start.safetensors_file import ChangedError, SafetensorsFile, StoredTensor

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_INDEX = ".index.json"
# In the order in which transformers looks for them.
_WEIGHTS = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)
]
_SMALL_FILES = (
    *("*config*.json", "*token*.json", "*vocab*", "*merges*", "tekken*.json", "bpe.codes"),
    *("*.jinja", "chat_template*", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "emoji.json"),
)
_TEMPLATES = "additional_chat_templates"


def weight_files(folder: Path, has: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """Returns the shards' index, if any, and the files with weights. `has` may download one."""
    candidates = _WEIGHTS
    with contextlib.suppress(OSError, ValueError, AttributeError):  # transformers names the fault
        if stated := json.loads((folder / "config.json").read_bytes()).get("transformers_weights"):
            candidates = [str(stated)]
    name = next(filter(has, candidates), None)
    if name is None or not name.endswith(_INDEX):
        return [], [name] if name else []
    return [name], sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))


class _Stamp(NamedTuple):
    written: tuple[int, int, int]  # the size, the inode and the time of the last write
    touched: int  # it changes with a write whose time was set back, but also with a new owner

    @classmethod
    def of(cls, path: Path) -> "_Stamp | None":
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        return cls((status.st_size, status.st_ino, status.st_mtime_ns), status.st_ctime_ns)


class CheckpointFiles:
    """The files as they were when this was made. Making it reads only the small ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        names = [path.name for path in folder.iterdir() if path.is_file()]
        small = [name for name in names if any(fnmatchcase(name, each) for each in _SMALL_FILES)]
        small += [f"{_TEMPLATES}/{path.name}" for path in folder.glob(f"{_TEMPLATES}/*.jinja")]
        index, self.weights = weight_files(folder, lambda name: (folder / name).is_file())
        adapters = ADAPTER_WEIGHTS if ADAPTER_CONFIG in names else ()
        self.adapter = [name for name in adapters if name in names][:1]
        stamps = {
            name: _Stamp.of(folder / name)
            for name in (*small, *index, *self.weights, *self.adapter)
        }
        self.stamps = {name: stamp for name, stamp in stamps.items() if stamp}
        self._small = {name: self._hash(name) for name in sorted({*small, *index})}

    @functools.cached_property
    def safetensors(self) -> dict[str, SafetensorsFile]:
        names = (name for name in (*self.weights, *self.adapter) if name.endswith(".safetensors"))
        return {name: SafetensorsFile(self.folder / name) for name in names}

    def tensors(self) -> dict[str, StoredTensor]:
        files = (self.safetensors[name] for name in self.weights)
        return {name: tensor for file in files for name, tensor in file.tensors.items()}

    def digests(self) -> dict[str, str]:
        """Returns the digests of all but the weights' values."""
        return self._small | {name: file.header_digest for name, file in self.safetensors.items()}

    def weight_digests(self) -> dict[str, str]:
        """Hashes the values that were read, since a size and a time would miss some writes."""
        return {name: file.digest() for name, file in self.safetensors.items()}

    def require_unchanged(self) -> None:
        """Raises if what was read may be partly from one checkpoint, and partly from another."""
        for name, stamp in self.stamps.items():
            now = _Stamp.of(self.folder / name)
            if not now or now.written != stamp.written:
                raise ChangedError(self.folder / name)
            if now != stamp:
                self._require_same_content(name)

    def _require_same_content(self, name: str) -> None:
        path = self.folder / name
        if name in self._small:
            is_same = self._hash(name) == self._small[name]
        else:  # a pickled file has no digest to compare with
            read = self.safetensors.get(name)
            is_same = read is not None and read.digest() == SafetensorsFile(path).digest()
        if not is_same:
            raise ChangedError(path)

    def _hash(self, name: str) -> str:
        try:
            return digest((self.folder / name).read_bytes())
        except OSError:  # if transformers needs the file, it says so
            return ABSENT
