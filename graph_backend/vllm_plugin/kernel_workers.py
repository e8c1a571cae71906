"""The worker for a release of vLLM that we have not tested. It caches kernels, and no more.

It knows the stages of a worker only by their names, and passes their arguments on unread.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graph_backend._log import logger
from graph_backend.cache.layered import Cache
from graph_backend.vllm_plugin import configuring
from graph_backend.vllm_plugin.engine_cache.rank import EngineCache

Worker = Any if TYPE_CHECKING else object


class KernelWorker(Worker):  # type: ignore[misc,valid-type]
    def __init__(self, vllm_config: Any, *given: Any, **more: Any) -> None:
        configuring.log_as_vllm_does()
        settings = configuring.settings_of(vllm_config, "npu")
        self.__folders = EngineCache(vllm_config, Cache.of(settings), settings)
        if settings.use_cache:
            self.__folders.redirect()
        super().__init__(vllm_config, *given, **more)
        self.__folders.redirect_static_kernels()

    def init_device(self, *given: Any, **more: Any) -> Any:
        with self.__folders.running_kernels():
            return super().init_device(*given, **more)

    def determine_available_memory(self, *given: Any, **more: Any) -> Any:
        with self.__folders.starting():
            return super().determine_available_memory(*given, **more)

    def compile_or_warm_up_model(self, *given: Any, **more: Any) -> Any:
        with self.__folders.starting():
            result = super().compile_or_warm_up_model(*given, **more)
        self.__folders.started()
        logger.info("graph mode: restored %s; the engine added %s", *self.__folders.counts())
        return result

    def execute_model(self, *given: Any, **more: Any) -> Any:
        with self.__folders.running_kernels():
            return super().execute_model(*given, **more)

    def sample_tokens(self, *given: Any, **more: Any) -> Any:
        with self.__folders.running_kernels():
            return super().sample_tokens(*given, **more)

    def shutdown(self, *given: Any, **more: Any) -> Any:
        with contextlib.closing(self.__folders):
            self.__folders.publish()
            return super().shutdown(*given, **more)


def subclasses_of(ours: type) -> Callable[[str], type]:
    """Returns a module's `__getattr__`, which puts `ours` over the worker that a name stands for.

    vLLM asks for a name such as `vllm_ascend:worker:worker:NPUWorker`.
    """

    @functools.cache
    def subclass(name: str) -> type:
        if ":" not in name:
            raise AttributeError(name)
        base = pkgutil.resolve_name(name.replace(":", "."))
        prefix = ours.__name__.removesuffix("Worker")
        return type(prefix + base.__name__, (ours, base), {"__module__": ours.__module__})

    return subclass


__getattr__ = subclasses_of(KernelWorker)
