"""vLLM inspects a model's class in a process of its own, which imports all of vLLM again."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from graph_backend._log import logger
from graph_backend._workspace import Workspace
from graph_backend.cache.key import GraphKey
from graph_backend.folders.folder import Folder
from graph_backend.folders.restoring import Folders, Provenance
from graph_backend.folders.table import MODEL_INSPECTION
from graph_backend.vllm_plugin import compat
from graph_backend.vllm_plugin.engine_cache import key


@contextlib.contextmanager
def cached(folders: Folders, label: str) -> Iterator[None]:
    with compat.around_inspection(functools.partial(_inspect, folders, label)):
        yield


def _inspect(folders: Folders, label: str, model_class: str, inspect: Callable[..., Any]) -> Any:
    try:
        own = key.sources([model_class.partition(".")[0]])
        ingredients = {"kind": MODEL_INSPECTION.kind, "model_class": model_class}
        graph_key, private = GraphKey(ingredients | key.of_software() | own), Workspace()
        folder = Folder(MODEL_INSPECTION, private.path / "modelinfos")
    except (OSError, LookupError, ImportError) as error:
        logger.warning("not using the cache for model inspection: %s", error)
        return inspect(None)
    with contextlib.ExitStack() as stack:
        stack.callback(private.remove)
        restored, started = folders.restore(graph_key, folder), time.perf_counter()
        result = inspect(folder.path)
        if folder.files():
            by = Provenance(label, "vllm", compile_seconds=time.perf_counter() - started)
            folders.save(graph_key, folder, by, restored)
        logger.info(
            f"graph mode: {'restored' if restored else 'ran'} the inspection of {model_class}"
        )
        return result
