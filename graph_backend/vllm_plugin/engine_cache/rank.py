"""One worker's compile folders: restored before the engine needs them, and published afterwards."""

import contextlib
import os
import sys
import threading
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
from graph_backend.folders import blame, kernels, table
from graph_backend.folders.folder import Folder, FolderSpec
from graph_backend.folders.kernels import KernelFolders
from graph_backend.folders.restoring import Folders, Provenance
from graph_backend.folders.table import COMPILE_CACHE, STARTUP_PLAN, STATIC_KERNELS, TRITON_KERNELS
from graph_backend.folders.toolchain import Toolchain
from graph_backend.vllm_plugin import compat, factors
from graph_backend.vllm_plugin.engine_cache import inspection, key

COMPILER = "vllm-ascend"
# vLLM puts Inductor's folder inside its compile cache.
_KERNELS = [spec for spec in table.KERNELS if spec.compiler != table.INDUCTOR_KERNELS.compiler]


class EngineCache:
    """Graphs are keyed by the model, and kernels by the toolchain alone."""

    def __init__(self, vllm_config: Any, cache: Cache, label: str, *, may_compile: bool) -> None:
        self._may_compile = may_compile
        self._vllm_config, self._cache, self._label = vllm_config, cache, label
        self._stored = Folders(cache)
        self.failures = self._stored.failures
        self._stack = contextlib.ExitStack()
        self._folders: dict[str, Folder] = {}
        self._toolchain = Toolchain(os.environ, [sys.executable])
        self._kernels = KernelFolders(cache, self._toolchain)
        self._ingredients: dict[str, str] | None = None
        self._keys: dict[str, GraphKey] = {}
        self.restored: dict[str, FolderRecord] = {}
        self.entries: dict[str, FolderRecord] = {}  # restored, or published since
        self._has_failed = False
        self._published_stamp: int | None = None
        self._publishing = threading.RLock()

    def redirect(self) -> None:
        """Points the engine at our folders. Those for kernels are filled already."""
        try:
            factors.named("vllm", factors.of_config(self._vllm_config))
            self._private = private = Workspace()
            self._stack.callback(private.remove)
            made = {s.kind: Folder(s, private.path / s.place) for s in table.VLLM_FOLDERS}
        except (OSError, TypeError, ValueError) as error:
            return self._give_up(summary(error))
        if not private.can_run_code:
            return self._give_up("kernels cannot run from TMPDIR, which is mounted noexec; set it")
        self._folders = made
        self._restore_kernels()
        variables = self._kernels.variables | {"VLLM_CACHE_ROOT": str(private.path)}
        # DeepGEMM takes a list, of which later folders may hold kernels that came with the image.
        in_image = os.environ.get("DG_JIT_CACHE_DIR") or os.environ.get("DJ_JIT_CACHE_DIR")
        if in_image and "DG_JIT_CACHE_DIR" in variables:
            variables["DG_JIT_CACHE_DIR"] += os.pathsep + in_image
        compilation = self._vllm_config.compilation_config
        given = [n for n, v in variables.items() if os.environ.get(n, "") not in ("", v, in_image)]
        if given := given + ["cache_dir"] * bool(compilation.cache_dir):
            logger.info(f"graph mode: leaving {' and '.join(given)} untouched, and unused")
        compilation.cache_dir = ""
        self._stack.callback(compat.forget_variables)
        for name, value in variables.items():
            self._stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        compat.forget_variables()
        self._stack.enter_context(compat.hashing(factors.of_environment, factors.of_config))
        self._stack.enter_context(inspection.cached(self._stored, self._label))

    def restore_plan(self, rank: int) -> None:
        """Call it once the device is set."""
        if not self._folders or self._ingredients is not None:
            return
        try:
            self._ingredients = key.of_worker(self._vllm_config, rank)
        except (OSError, LookupError, ImportError) as error:
            return self._warn_unkeyed(error)
        self._restore(STARTUP_PLAN, self._ingredients)

    def restore_graphs(self, models: Iterable[torch.nn.Module], device: torch.device) -> None:
        """Call it once the weights are loaded, and before the first forward pass."""
        if STATIC_KERNELS.kind in self._kernels.folders and compat.builds_static_kernels():
            self._stack.enter_context(compat.static_kernels_in(self._private.path))
        if self._ingredients is None:
            return
        try:
            self._restore(COMPILE_CACHE, self._ingredients | key.of_models(models, device))
        except (OSError, LookupError, ImportError) as error:
            self._warn_unkeyed(error)

    @property
    def missing(self) -> list[str]:
        """The compile cache always has an entry, which names the folders that belong with it."""
        if COMPILE_CACHE.kind not in self.restored:
            return [COMPILE_CACHE.kind]
        empty = [kind for kind in self._keys if kind not in self.restored]
        empty += [kind for kind, folder in self._kernels.folders.items() if not folder.restored]
        return [kind for kind in empty if kind in self.restored[COMPILE_CACHE.kind].built_with]

    def explain(self, kind: str, limit: int | None = None) -> Explanation:
        if kind in self._kernels.folders:
            return self._kernels.explain(self._kernels.folders[kind], limit)
        if kind not in self._keys:
            return Explanation(None, [])
        alike = [each for each in self._cache.recent(FolderRecord, limit) if each.subkind == kind]
        return explain(self._keys[kind].ingredients, {}, alike)

    def publish(self, compile_seconds: float, kv_plan: str | None) -> None:
        with self._publishing:
            if self._has_failed or not self._folders:
                return
            self._published_stamp = self._kernels_stamp()
            if self._kernels.folders:  # vllm-ascend may set a variable of Triton's as it runs
                now = self._toolchain.elsewhere(os.environ, None)
                self._kernels.leave_if_changed(now, is_starting=False)
            self._kernels.publish(has_ended=self._cache.must_store)
            by = Provenance(self._label, COMPILER)
            filled = [kind for kind, folder in self._kernels.folders.items() if folder.set.kernels]
            if STARTUP_PLAN.kind in self._keys and self._folders[STARTUP_PLAN.kind].files():
                self._save(STARTUP_PLAN.kind, by)
                filled.append(STARTUP_PLAN.kind)
            if COMPILE_CACHE.kind in self._keys:  # last, since it stands for the whole start
                by = replace(by, compile_seconds=compile_seconds, kv_plan=kv_plan)
                by = replace(by, built_with=filled, kernel_keys=self._kernel_keys)
                self._save(COMPILE_CACHE.kind, by)
            self._cache.apply_size_limit()

    def publish_new_kernels(self, compile_seconds: float, kv_plan: str | None) -> None:
        """It is cheap enough for each step, since Triton makes a folder for each kernel."""
        if not self._has_failed and (stamp := self._kernels_stamp()) != self._published_stamp:
            self._published_stamp = stamp
            given = compile_seconds, kv_plan
            threading.Thread(target=self.publish, args=given, daemon=True).start()

    def report(self) -> list[dict[str, Any]]:
        """A kernel counts as one file."""
        found = []
        for kind, entry in self.entries.items():
            before = self.restored[kind].files if kind in self.restored else None
            added = sum(file != (before or {}).get(name) for name, file in entry.files.items())
            found.append((kind, entry.id, before is not None, len(entry.files), added))
        for kind, folder in self._kernels.folders.items():
            if records := [each.record for each in folder.set.records]:
                newest, count = max(records, key=lambda each: each.created), len(folder.set.kernels)
                found.append((kind, newest.id, bool(folder.restored), count, folder.built))
        return [
            {"kind": kind, "id": one, "status": "hit" if is_hit else "compiled"}
            | {"files": count, "new_files": added}
            for kind, one, is_hit, count, added in found
        ]

    def restored_counts(self) -> dict[str, int]:
        of_kernels = {kind: len(each.restored) for kind, each in self._kernels.folders.items()}
        return {kind: len(each.files) for kind, each in self.restored.items()} | of_kernels

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surrounds a stage of the start that runs what was restored."""
        try:
            with self.failures.noting_crashes(list(self._used.values())):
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
        used = {k: v for k, v in self._used.items() if k == TRITON_KERNELS.kind or not is_serving}
        if any(map(_has_another_cause, blame.chain(error))):
            used = {}
        failure = blame.Failure.of_error(error)
        if guilty := [digest for kind, digest in used.items() if self._came_from(kind, failure)]:
            self.failures.set_aside(guilty, failure.reason)
        else:
            self.failures.note_failure(list(used.values()), failure, in_service=is_serving)

    def close(self) -> None:
        with self._publishing:
            self._keys.clear()
            self._folders.clear()
            self._stack.close()

    @property
    def _used(self) -> dict[str, str]:
        """The key of each folder that has restored files."""
        folders = self._kernels.folders.items()
        return {kind: each.set.key.digest for kind, each in folders if each.restored} | {
            kind: self._keys[kind].digest
            for kind, record in self.restored.items()
            if record.files and kind in self._keys
        }

    def _came_from(self, kind: str, failure: blame.Failure) -> bool:
        if kind in self.restored:
            folder, files = self._folders[kind], self.restored[kind].files
        else:
            own = self._kernels.folders[kind]
            folder = Folder(FolderSpec(kind), own.path)
            files = {n: f for n, f in folder.files().items() if os.path.dirname(n) in own.restored}
        return failure.read(files, folder.path) or failure.ran(files, folder.reader(files))

    def _kernels_stamp(self) -> int | None:
        with contextlib.suppress(KeyError, OSError):
            return os.stat(self._kernels.folders[TRITON_KERNELS.kind].path).st_mtime_ns
        return None

    def _restore_kernels(self) -> None:
        """Those that a `graph-cache run` above this process keeps are left to it."""
        self._stack.callback(self._kernels.close)
        self._toolchain.prepare()
        sets = kernels.sets(self._cache, self._toolchain, _KERNELS)
        self._kernel_keys = [each.key.digest for each in sets]
        sets = [each for each in sets if each.spec.kind not in kernels.kept_by_run(os.environ)]
        for each in sets:
            kind, digest = each.spec.kind, each.key.digest
            if self.failures.goes_without(digest, kind, may_compile=self._may_compile):
                each.stores = "none"
        self._kernels.open(sets, self._private.path)
        self._kernels.restore()

    def _restore(self, spec: FolderSpec, ingredients: dict[str, str]) -> None:
        graph_key = self._keys[spec.kind] = GraphKey({"kind": spec.kind, **ingredients})
        folder = self._folders[spec.kind]
        if record := self._stored.restore(graph_key, folder, may_compile=self._may_compile):
            self.restored[spec.kind] = self.entries[spec.kind] = record

    def _save(self, kind: str, by: Provenance) -> None:
        extends = self.entries.get(kind)
        if record := self._stored.save(self._keys[kind], self._folders[kind], by, extends):
            self.entries[kind] = record

    def _give_up(self, cause: str) -> None:
        if self._cache.must_store:
            raise CacheError(f"cannot cache what the engine compiles: {cause}")
        logger.warning("the engine keeps to its own folders, outside the cache: %s", cause)

    def _warn_unkeyed(self, error: Exception) -> None:
        cause = f"the key cannot describe this model ({summary(error)})"
        if self._cache.must_store:
            raise CacheError(f"cannot cache what the engine compiles: {cause}")
        logger.warning("the engine compiles its graphs at each start, since %s", cause)


def _has_another_cause(error: BaseException) -> bool:
    """Its type tells of a setting, a peer that has gone, or free memory, which floats."""
    return isinstance(error, GraphError | torch.distributed.DistError) or is_out_of_resources(error)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
