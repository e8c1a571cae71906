"""Compilers' folders that no variable moves. Kernels are passed between those and ours."""

import contextlib
import getpass
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graph_backend.cache.storage import locks, temporary
from graph_backend.folders import finished

_PATIENCE = 10


class FixedPlace:
    """What was there before the job is never stored, since any toolchain may have built it."""

    def __init__(self, folder: Path, working: Path, is_ascend: bool) -> None:
        self._folder, self._is_ascend = folder, is_ascend

    def offer(self) -> None:
        """Lets the compiler find the kernels of our folder."""

    def collect(self) -> None:
        """Brings the kernels that the compiler has finished into our folder."""

    def withdraw(self) -> None:
        """Forgets the kernels that our folder no longer has."""


class StaticKernels(FixedPlace):
    """torch-npu keeps an index in the working folder, with the path of each key's package.

    Our folder has the package as `<the index's name>/<key>/<its name>`.
    """

    def __init__(self, folder: Path, working: Path, is_ascend: bool) -> None:
        super().__init__(folder, working, is_ascend)
        self._indexes = working / "static_kernel_compile_outputs/static_kernel_cache"
        self._seen = {package for _, _, package in self._packages()}

    def offer(self) -> None:
        for index in self._folder.iterdir():
            ours = {package.parent.name: str(package) for package in index.glob("*/*.run")}
            with self._editing(self._indexes / f"{index.name}.json") as packages:
                packages |= {
                    k: v for k, v in ours.items() if not os.path.exists(packages.get(k, ""))
                }

    def collect(self) -> None:
        """A package is in the index only once it is finished."""
        outputs = self._indexes.parent.resolve()
        for index, key, package in self._packages():
            is_new = package not in self._seen and Path(package).parent.parent == outputs
            if is_new and re.fullmatch(r"\w+", key):
                with tempfile.TemporaryDirectory(dir=self._folder.parent) as staging:
                    (copy := Path(staging, key)).mkdir()
                    for each in Path(package).parent.glob("*.run"):
                        shutil.copy(each, copy)
                    (self._folder / index).mkdir(exist_ok=True)
                    with contextlib.suppress(OSError):  # another rank was first
                        copy.rename(self._folder / index / key)
                self._seen.add(package)

    def withdraw(self) -> None:
        def is_gone(package: str) -> bool:
            return package.startswith(f"{self._folder}/") and not os.path.exists(package)

        for name in {index for index, _, package in self._packages() if is_gone(package)}:
            with self._editing(index := self._indexes / f"{name}.json") as packages:
                for key in [key for key, package in packages.items() if is_gone(package)]:
                    del packages[key]
            if not packages:
                index.unlink()
                index.with_suffix(".lock").unlink()
                with contextlib.suppress(OSError):
                    self._indexes.rmdir()
                    self._indexes.parent.rmdir()

    def _packages(self) -> Iterator[tuple[str, str, str]]:
        for index in self._indexes.glob("*.json"):
            yield from ((index.stem, key, package) for key, package in _read(index).items())

    @contextlib.contextmanager
    def _editing(self, index: Path) -> Iterator[dict[str, str]]:
        """Under the lock that torch-npu takes."""
        index.parent.mkdir(parents=True, exist_ok=True)
        with locks.exclusive(index.with_suffix(".lock"), _PATIENCE):
            yield (packages := _read(index))
            with temporary.replacing(index, index.with_name(temporary.name()), 0o644) as file:
                file.write(json.dumps(packages, indent=4).encode())


class InductorHeaders(FixedPlace):
    """Inductor precompiles its header at each start that lacks it, even if every kernel hits.

    It keeps it under TMPDIR, as our folder is, so hard links do.
    """

    def __init__(self, folder: Path, working: Path, is_ascend: bool) -> None:
        super().__init__(folder, working, is_ascend)
        self._headers = _inductors_folder() / "precompiled_headers"
        self._before = set(self._headers.glob("*.gch"))

    def offer(self) -> None:
        for header in self._folder.iterdir():
            self._headers.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.link(header, self._headers / header.name)

    def collect(self) -> None:
        for header in set(self._headers.glob("*.gch")) - self._before:
            with contextlib.suppress(OSError):
                is_own = header.lstat().st_uid == os.geteuid()
                if is_own and finished.is_closed(str(header)) and finished.files([str(header)]):
                    os.link(header, self._folder / header.name)


class InductorGraphs(FixedPlace):
    """They are not shared, so they stay in torch's own folder, as they would without us.

    Not on Ascend, where a graph writes its Triton kernels back, whichever CANN has built them.
    """

    def offer(self) -> None:
        for name in () if self._is_ascend else ("fxgraph", "aotautograd"):
            with contextlib.suppress(OSError):
                (usual := _inductors_folder() / name).mkdir(parents=True, exist_ok=True)
                if usual.stat().st_uid == os.geteuid():
                    (self._folder / name).symlink_to(usual)


def _inductors_folder() -> Path:
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def _read(index: Path) -> dict[str, str]:
    """torch-npu too takes an index that it cannot read for an empty one."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return {key: str(path) for key, path in json.loads(index.read_bytes()).items()}
    return {}
