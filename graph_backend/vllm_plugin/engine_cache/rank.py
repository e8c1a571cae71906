"""One worker's compile folders: restored before the engine needs them, and published afterwards."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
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
from graph_backend.settings import Settings
from graph_backend.vllm_plugin import NAME, compat, configuring, factors, flags
from graph_backend.vllm_plugin.engine_cache import inspection, key

COMPILER = "vllm-ascend"
# vLLM puts Inductor's folder inside its compile cache.
_KERNELS = [spec for spec in table.KERNELS if spec.compiler != table.INDUCTOR_KERNELS.compiler]


class EngineCache:
    """Graphs are keyed by the model, and kernels by the toolchain alone."""

    def __init__(self, vllm_config: Any, cache: Cache, settings: Settings) -> None:
        self._config = configuring.config_of(vllm_config)
        self._may_compile, self._label = not settings.no_compile, settings.model
        self._vllm_config, self._cache = vllm_config, cache
        self._stored = Folders(cache)
        self._failures = self._stored.failures
        self._stack = contextlib.ExitStack()
        self._private: Workspace | None = None
        self._folders: dict[str, Folder] = {}
        self._toolchain = Toolchain(os.environ, [sys.executable])
        self._kernels = KernelFolders(cache, self._toolchain)
        self._ingredients: dict[str, str] | None = None
        self._keys: dict[str, GraphKey] = {}
        self.restored: dict[str, FolderRecord] = {}
        self.entries: dict[str, FolderRecord] = {}  # restored, or published since
        self.is_serving = self._has_failed = False
        self._by = Provenance(self._label, COMPILER)
        self._published_stamp: int | None = None
        self._publishing = threading.RLock()

    def redirect(self) -> None:
        """Points the engine at our folders. Those for kernels are filled already."""
        specs = table.VLLM_FOLDERS if self._config.caches_graphs else ()
        try:
            if specs:
                factors.named("vllm", factors.of_config(self._vllm_config))
            private = Workspace()
            self._stack.callback(private.remove)
            made = {spec.kind: Folder(spec, private.path / spec.place) for spec in specs}
        except (OSError, TypeError, ValueError) as error:
            return self._give_up(summary(error))
        if not private.can_run_code:
            return self._give_up("kernels cannot run from TMPDIR, which is mounted noexec; set it")
        self._private, self._folders = private, made
        self._restore_kernels(private.path)
        variables = self._kernels.variables
        # DeepGEMM takes a list, of which later folders may hold kernels that came with the image.
        in_image = os.environ.get("DG_JIT_CACHE_DIR") or os.environ.get("DJ_JIT_CACHE_DIR")
        if in_image and "DG_JIT_CACHE_DIR" in variables:
            variables["DG_JIT_CACHE_DIR"] += os.pathsep + in_image
        if made:
            variables["VLLM_CACHE_ROOT"] = str(private.path)
        given = [n for n, v in variables.items() if os.environ.get(n, "") not in ("", v, in_image)]
        for name, value in variables.items():
            self._stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        if made:
            given += ["cache_dir"] * bool(self._vllm_config.compilation_config.cache_dir)
            self._redirect_graphs()
        if given:
            logger.info(f"graph mode: leaving {' and '.join(given)} untouched, and unused")

    def _redirect_graphs(self) -> None:
        def of_config(vllm_config: Any) -> dict[str, Any] | None:
            # A draft model has a copy of our configuration. A trainer may have another engine.
            is_ours = getattr(vllm_config.observability_config, NAME, None) == self._config
            return factors.of_config(vllm_config) if is_ours else None

        self._vllm_config.compilation_config.cache_dir = ""
        inductor = table.INDUCTOR_KERNELS.variable  # vLLM will point it into our folder
        self._stack.callback(_set_variable, inductor, os.environ.get(inductor))
        compat.forget_variables()
        self._stack.enter_context(compat.hashing(factors.of_environment, of_config))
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

    def redirect_static_kernels(self) -> None:
        """Call it once the platform's worker exists."""
        if self._private and STATIC_KERNELS.kind in self._kernels.folders:
            try:
                if compat.builds_static_kernels():
                    self._stack.enter_context(compat.static_kernels_in(self._private.path))
            except (ImportError, AttributeError) as error:
                logger.warning("static kernels are not cached in this release: %s", error)

    def restore_graphs(self, models: Sequence[torch.nn.Module], device: torch.device) -> None:
        """Call it once the weights are loaded, and before the first forward pass."""
        if self._ingredients is None:
            return
        try:
            of_models = key.of_models(models, device, self._vllm_config)
            self._restore(COMPILE_CACHE, self._ingredients | of_models)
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
        return explain(self._keys[kind].ingredients, self._flags, alike)

    def started(self, compile_seconds: float = 0, kv_plan: str | None = None) -> None:
        """Call it once the engine is ready. Nothing is published before."""
        self.is_serving = True
        self._by = replace(self._by, compile_seconds=compile_seconds, kv_plan=kv_plan)
        self._failures.note_success()
        self.publish()

    def publish(self) -> None:
        with self._publishing:
            if self._has_failed or not (self.is_serving and self._private):
                return
            self._published_stamp = self._kernels_stamp()
            if self._kernels.folders:  # vllm-ascend may set a variable of Triton's as it runs
                now = self._toolchain.elsewhere(os.environ, None)
                self._kernels.leave_if_changed(now, is_starting=False)
            self._kernels.publish(has_ended=self._cache.must_store)
            filled = [kind for kind, folder in self._kernels.folders.items() if folder.set.kernels]
            if STARTUP_PLAN.kind in self._keys and self._folders[STARTUP_PLAN.kind].files():
                self._save(STARTUP_PLAN.kind, Provenance(self._label, COMPILER))
                filled.append(STARTUP_PLAN.kind)
            if COMPILE_CACHE.kind in self._keys:  # last, since it stands for the whole start
                self._remove_unloadable_traces()
                by = replace(self._by, built_with=filled, kernel_keys=self._kernel_keys)
                self._save(COMPILE_CACHE.kind, replace(by, settings=self._flags))
            self._cache.apply_size_limit()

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

    def counts(self) -> tuple[str, str]:
        """Says how many files were restored, and how many the engine has added."""
        restored = {kind: len(each.files) for kind, each in self.restored.items()}
        restored |= {kind: len(each.restored) for kind, each in self._kernels.folders.items()}
        return _files(restored), _files({each["kind"]: each["new_files"] for each in self.report()})

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surrounds a stage of the start that runs what was restored."""
        try:
            with self._failures.noting_crashes(list(self._used.values())):
                yield
        except Exception as error:
            self._failed(error)
            raise

    @contextlib.contextmanager
    def running_kernels(self) -> Iterator[None]:
        """Surrounds a step, whose failure may be a restored kernel's, and stores its new kernels.

        They are stored at once, since a server is often killed. Looking for them takes one stat,
        since Triton makes a folder for each kernel.
        """
        try:
            yield
        except Exception as error:
            self._failed(error)
            raise
        if self.is_serving and (stamp := self._kernels_stamp()) != self._published_stamp:
            self._published_stamp = stamp
            threading.Thread(target=self.publish, daemon=True).start()

    def _failed(self, error: Exception) -> None:
        """Sets aside the folders that the error came from. If none did, it counts against all."""
        is_serving = self.is_serving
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
            self._failures.set_aside(guilty, failure.reason)
        else:
            self._failures.note_failure(list(used.values()), failure, in_service=is_serving)

    def close(self) -> None:
        with self._publishing:
            had_graphs, self._private, self.is_serving = bool(self._folders), None, False
            self._keys.clear()
            self._folders.clear()
            self._stack.close()
            if had_graphs:
                compat.forget_variables()

    @property
    def _flags(self) -> dict[str, str]:
        return flags.in_key(self._config.flags, self._ingredients or {}, self._vllm_config)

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

    def _restore_kernels(self, working: Path) -> None:
        """Those that a `graph-cache run` above this process keeps are left to it."""
        self._stack.callback(self._kernels.close)
        self._toolchain.prepare()
        sets = kernels.sets(self._cache, self._toolchain, _KERNELS)
        self._kernel_keys = [each.key.digest for each in sets]
        sets = [each for each in sets if each.spec.kind not in kernels.kept_by_run(os.environ)]
        for each in sets:
            kind, digest = each.spec.kind, each.key.digest
            if self._failures.goes_without(digest, kind, may_compile=self._may_compile):
                each.stores = "none"
        self._kernels.open(sets, working)
        self._kernels.restore()

    def _restore(self, spec: FolderSpec, ingredients: dict[str, str]) -> None:
        graph_key = self._keys[spec.kind] = GraphKey({"kind": spec.kind, **ingredients})
        folder = self._folders[spec.kind]
        if record := self._stored.restore(graph_key, folder, may_compile=self._may_compile):
            self.restored[spec.kind] = self.entries[spec.kind] = record

    def _remove_unloadable_traces(self) -> None:
        folder, entry = self._folders[COMPILE_CACHE.kind], self.entries.get(COMPILE_CACHE.kind)
        for name in folder.files().keys() - (entry.files if entry else ()):
            with contextlib.suppress(FileNotFoundError):
                if compat.is_trace_of_one_process(folder.path / name):
                    (folder.path / name).unlink()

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


def _files(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} of {kind}" for kind, count in counts.items() if count) or "nothing"


def _has_another_cause(error: BaseException) -> bool:
    """Its type tells of a setting, a peer that has gone, or free memory, which floats."""
    return isinstance(error, GraphError | torch.distributed.DistError) or is_out_of_resources(error)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
