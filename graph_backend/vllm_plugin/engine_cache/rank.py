"""One worker's compile folders: restored before the engine needs them, and published afterwards."""

import contextlib
import os
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from graph_backend._errors import CacheError, GraphError, is_out_of_resources, summary
from graph_backend._log import logger
from graph_backend._workspace import Workspace
from graph_backend.cache.explain import Explanation, explain
from graph_backend.cache.key import GraphKey
from graph_backend.cache.kinds.folder import FolderRecord
from graph_backend.cache.layered import Cache
from graph_backend.folders import blame, table
from graph_backend.folders.folder import Folder, FolderSpec
from graph_backend.folders.restoring import Folders, Provenance
from graph_backend.folders.table import COMPILE_CACHE, TRITON_KERNELS
from graph_backend.vllm_plugin import compat, factors
from graph_backend.vllm_plugin.engine_cache import inspection, key

COMPILER = "vllm-ascend"


class EngineCache:
    def __init__(self, vllm_config: Any, cache: Cache, label: str, *, may_compile: bool) -> None:
        self._may_compile = may_compile
        self._vllm_config, self._cache, self._label = vllm_config, cache, label
        self._stored = Folders(cache)
        self.failures = self._stored.failures
        self._stack = contextlib.ExitStack()
        self._folders: dict[FolderSpec, Folder] = {}
        self._ingredients: dict[str, str] | None = None
        self._keys: dict[FolderSpec, GraphKey] = {}
        self.restored: dict[FolderSpec, FolderRecord] = {}
        self.entries: dict[FolderSpec, FolderRecord] = {}  # restored, or published since
        self._has_failed = False
        self._published_stamp: int | None = None

    def redirect(self) -> None:
        """Points the engine at private folders, which are still empty."""
        try:
            factors.named("vllm", factors.of_config(self._vllm_config))
            self._private = Workspace()
            self._stack.callback(self._private.remove)
            made = {s: Folder(s, self._private.path / s.place) for s in table.FOLDERS}
        except (OSError, TypeError, ValueError) as error:
            return self._give_up(summary(error))
        if not self._private.can_run_code:
            return self._give_up("kernels cannot run from TMPDIR, which is mounted noexec; set it")
        compilation = self._vllm_config.compilation_config
        if given := table.set_by_user() + ["cache_dir"] * bool(compilation.cache_dir):
            logger.info(f"graph mode: leaving {' and '.join(given)} untouched, and unused")
        compilation.cache_dir = ""
        self._folders = made
        self._stack.callback(compat.forget_variables)
        for name, value in table.variables(self._private.path).items():
            self._stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        compat.forget_variables()
        self._stack.enter_context(compat.hashing(factors.of_environment, factors.of_config))
        self._stack.enter_context(inspection.cached(self._stored, self._label))

    def restore_kernels(self, rank: int) -> None:
        """Once the device is set, and before the first kernel runs."""
        if not self._folders or self._ingredients is not None:
            return
        try:
            self._ingredients = key.of_worker(self._vllm_config, rank)
        except (OSError, LookupError, ImportError) as error:
            return self._warn_unkeyed(error)
        for spec in self._folders:
            if spec != COMPILE_CACHE:
                self._restore(spec, self._ingredients)

    def restore_graphs(self, models: Iterable[torch.nn.Module], device: torch.device) -> None:
        """Once the weights are loaded, and before the first forward pass."""
        if self._ingredients is None:
            return
        if compat.builds_static_kernels():
            self._stack.enter_context(compat.static_kernels_in(self._private.path))
        try:
            self._restore(COMPILE_CACHE, self._ingredients | key.of_models(models, device))
        except (OSError, LookupError, ImportError) as error:
            self._warn_unkeyed(error)

    @property
    def missing(self) -> list[FolderSpec]:
        """The compile cache always has an entry, which names the folders that belong with it."""
        if COMPILE_CACHE not in self.restored:
            return [COMPILE_CACHE]
        needed = self.restored[COMPILE_CACHE].built_with
        return [spec for spec in self._keys if spec.kind in needed and spec not in self.restored]

    def explain(self, spec: FolderSpec, limit: int | None = None) -> Explanation:
        if spec not in self._keys:
            return Explanation(None, [])
        alike = [
            each for each in self._cache.recent(FolderRecord, limit) if each.subkind == spec.kind
        ]
        return explain(self._keys[spec].ingredients, {}, alike)

    def publish(self, compile_seconds: float, kv_plan: str | None) -> None:
        if self._has_failed:
            return
        self._published_stamp = self._kernels_stamp()
        by = Provenance(self._label, COMPILER)
        filled = [s for s in self._keys if s != COMPILE_CACHE and self._folders[s].files()]
        for spec in filled:
            self._save(spec, by)
        if COMPILE_CACHE in self._keys:  # last, since it stands for the whole start
            kinds = [spec.kind for spec in filled]
            by = replace(by, compile_seconds=compile_seconds, kv_plan=kv_plan, built_with=kinds)
            self._save(COMPILE_CACHE, by)
        self._cache.apply_size_limit()

    def has_new_kernels(self) -> bool:
        """Cheap enough for each step: Triton makes a folder for each kernel that it builds."""
        return not self._has_failed and self._kernels_stamp() != self._published_stamp

    def new_files(self) -> dict[FolderSpec, int]:
        """How many the engine has added to each folder, or changed."""
        counts = {}
        for spec, folder in self._folders.items():
            before = self.restored[spec].files if spec in self.restored else {}
            counts[spec] = sum(file != before.get(name) for name, file in folder.files().items())
        return counts

    def report(self) -> list[dict[str, Any]]:
        added = self.new_files()
        return [
            {
                "kind": spec.kind,
                "id": entry.id,
                "status": "hit" if spec in self.restored else "compiled",
                "files": len(entry.files),
                "new_files": added[spec],
            }
            for spec, entry in self.entries.items()
        ]

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around a stage of the start that runs what was restored."""
        try:
            with self.failures.noting_crashes([self._keys[spec].digest for spec in self._used]):
                yield
        except Exception as error:
            self.failed(error, is_serving=False)
            raise

    def failed(self, error: Exception, *, is_serving: bool) -> None:
        """Sets aside the folders that the error came from. If none did, it counts against all."""
        frames = traceback.walk_tb(error.__traceback__)
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames}
        # Once it serves, only Triton still loads files: each kernel at its first launch.
        if self._has_failed or (is_serving and "triton" not in packages):
            return
        self._has_failed = True
        used = [spec for spec in self._used if spec == TRITON_KERNELS or not is_serving]
        if any(map(_has_another_cause, blame.chain(error))):
            used = []
        failure = blame.Failure.of_error(error)
        if guilty := [spec for spec in used if self._came_from(spec, failure)]:
            self.failures.set_aside([self._keys[spec].digest for spec in guilty], failure.reason)
        else:
            keys = [self._keys[spec].digest for spec in used]
            self.failures.note_failure(keys, failure, in_service=is_serving)

    def close(self) -> None:
        self._keys.clear()
        self._folders.clear()
        self._stack.close()

    @property
    def _used(self) -> list[FolderSpec]:
        return [spec for spec in self._keys if spec in self.restored and self.restored[spec].files]

    def _came_from(self, spec: FolderSpec, failure: blame.Failure) -> bool:
        files, folder = self.restored[spec].files, self._folders[spec]
        return failure.read(files, folder.path) or failure.ran(files, folder.reader(files))

    def _kernels_stamp(self) -> int | None:
        with contextlib.suppress(KeyError, OSError):
            return os.stat(self._folders[TRITON_KERNELS].path).st_mtime_ns
        return None

    def _restore(self, spec: FolderSpec, ingredients: dict[str, str]) -> None:
        self._keys[spec] = GraphKey({"kind": spec.kind, **ingredients})
        folder = self._folders[spec]
        if record := self._stored.restore(self._keys[spec], folder, may_compile=self._may_compile):
            self.restored[spec] = self.entries[spec] = record

    def _save(self, spec: FolderSpec, by: Provenance) -> None:
        extends = self.entries.get(spec)
        if record := self._stored.save(self._keys[spec], self._folders[spec], by, extends):
            self.entries[spec] = record

    def _give_up(self, cause: str) -> None:
        if self._cache.must_store:
            raise CacheError(f"cannot cache what the engine compiles: {cause}")
        logger.warning("the engine keeps to its own folders, outside the cache: %s", cause)

    def _warn_unkeyed(self, error: Exception) -> None:
        cause = f"the key cannot describe this model ({summary(error)})"
        if self._cache.must_store:
            raise CacheError(f"cannot cache what the engine compiles: {cause}")
        logger.warning("the engine compiles at each start, since %s", cause)


def _has_another_cause(error: BaseException) -> bool:
    """Its type tells of a setting, a peer that has gone, or free memory, which floats."""
    return isinstance(error, GraphError | torch.distributed.DistError) or is_out_of_resources(error)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
