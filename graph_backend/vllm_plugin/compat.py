"""All that differs by the release of vLLM or vllm-ascend, and each private name that we use.

An upgrade has this one file to check. Each patch raises if its target is gone. Every vLLM process
imports this module, on any release, so torch and vLLM are imported only where they are used.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from graph_backend import _versions

Factors = dict[str, Any]


def _imported_version() -> str:
    return str(getattr(sys.modules["vllm"], "__version__", "an unknown release"))


def why_not_served(version: str | None = None) -> str | None:
    """Says why graph mode cannot run on this version of vLLM: by default, the imported one."""
    version = version or _imported_version()
    if _versions.release(version)[:2] == _versions.release(_versions.VLLM):
        return None
    return (
        f"graph mode needs vLLM {_versions.VLLM}, and {version} is installed; "
        "use that release, or see if a newer ascend-graph serves this one"
    )


def must_hide_our_keys(device: str, *, is_on: bool) -> bool:
    """Whether an engine that we do not serve is kept from seeing our keys."""
    release = _versions.release(_imported_version())  # vllm-ascend has its vLLM's number
    if is_on:  # before 0.13, vllm-ascend acts on `torchair_graph_config` itself
        return device != "npu" or release >= (0, 13)
    return device == "npu" and release >= (0, 27)  # it refuses the keys that it does not know


def server_argument_parser(program: str) -> Any:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser(prog=program))


def request_errors() -> tuple[type[Exception], ...]:
    """Returns the errors with which the engine refuses a request, and goes on."""
    from vllm.exceptions import VLLMClientError

    return ValueError, VLLMClientError


def environment_factors() -> Factors:
    from vllm import envs

    return dict(envs.compile_factors())


def config_factors(vllm_config: Any) -> Factors:
    return dict(vllm_config.compile_factors())


def compile_seconds(vllm_config: Any) -> float:
    """Returns how long the engine has spent compiling in this process."""
    compilation = vllm_config.compilation_config
    return float(compilation.compilation_time + compilation.encoder_compilation_time)


def compilation_times(seconds: float) -> Any:
    """Returns what a worker's `compile_or_warm_up_model` must."""
    from vllm.v1.worker.worker_base import CompilationTimes

    return CompilationTimes(seconds, 0.0)


def models_of(worker: Any) -> list[Any]:
    """Returns the worker's model, and its draft model if it has one."""
    import torch

    draft = getattr(getattr(worker.model_runner, "speculator", None), "model", None)
    return [model for model in (worker.get_model(), draft) if isinstance(model, torch.nn.Module)]


def kv_cache_layers(worker: Any) -> Mapping[str, Any]:
    return dict(worker.get_kv_cache_layer_configs())


def local_collectives(group: Any) -> AbstractContextManager[Any]:
    """Makes the group's collectives give results of the right shape, and wait for no other rank."""
    import torch

    ranks = group.world_size
    return patch.multiple(
        group,
        _all_reduce_out_place=torch.clone,
        _all_gather_out_place=lambda x, dim: torch.cat([x] * ranks, dim),
        _reduce_scatter_out_place=lambda x, dim: x.chunk(ranks, dim)[0].clone(),
    )


def kv_cache_allocator(allocate: Callable[..., Any]) -> AbstractContextManager[Any]:
    from vllm.v1.worker import utils

    return patch.object(utils, "_allocate_kv_cache_buffer", allocate)


def set_cpu_op(name: str, function: Callable[..., Any]) -> None:
    from vllm import _cpu_ops

    getattr(_cpu_ops, name)
    setattr(_cpu_ops, name, function)


def decode_sizes(vllm_config: Any) -> tuple[int, ...]:
    """Returns the numbers of requests for which the engine captures a decode step."""
    return tuple(vllm_config.compilation_config.decode_cudagraph_capture_request_sizes or ())


def set_decode_sizes(vllm_config: Any, sizes: list[int]) -> None:
    """Call it once the platform has chosen all sizes, so that those for prefills stay."""
    compilation = vllm_config.compilation_config
    compilation.decode_cudagraph_capture_request_sizes = sizes
    compilation.max_decode_cudagraph_capture_requests = None
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    vllm_config._set_cudagraph_sizes()


def forget_variables() -> None:
    """Makes vLLM read its variables again. It caches them once an engine has started."""
    from vllm import envs

    if envs._is_envs_cache_enabled():
        envs.__getattr__.cache_clear()


@contextlib.contextmanager
def hashing(
    of_environment: Callable[[], Factors], of_config: Callable[[Any], Factors]
) -> Iterator[None]:
    """Makes vLLM name its compile cache's folders by these factors, and sources by content."""
    from vllm.compilation import backends, caching
    from vllm.config.utils import hash_factors

    def hashes(vllm_config: Any) -> tuple[str, str, Factors, Factors]:
        environment, config = of_environment(), of_config(vllm_config)
        return hash_factors(environment), hash_factors(config), environment, config

    def sources(contents: Any) -> list[str]:
        # Generated code has no hash. A trace lists it and a load does not, which would miss.
        return sorted(each["hash"] for each in caching.get_code_factors(contents) if "hash" in each)

    with (
        patch.object(caching, "compute_env_and_config_hashes", hashes),
        patch.multiple(backends, compute_env_and_config_hashes=hashes, get_code_factors=sources),
    ):
        yield


def around_inspection(around: Callable[..., Any]) -> AbstractContextManager[Any]:
    """`around` gets the class's name, and a function that inspects it with a given cache folder."""
    from vllm.model_executor.models.registry import _LazyRegisteredModel as Model

    original = Model.inspect_model_cls

    def inspect_model_cls(model: Any) -> Any:
        def inspect(folder: Path | None) -> Any:
            folder = folder or Model._get_cache_dir()
            with patch.object(Model, "_get_cache_dir", staticmethod(lambda: folder)):
                return original(model)

        return around(f"{model.module_name}.{model.class_name}", inspect)

    return patch.object(Model, "inspect_model_cls", inspect_model_cls)


def builds_static_kernels() -> bool:
    from vllm_ascend.ascend_config import get_ascend_config

    return bool(get_ascend_config().ascend_compilation_config.enable_static_kernel)


def static_kernels_in(folder: Path) -> AbstractContextManager[Any]:
    """Moves static kernels out of the working folder, for which vllm-ascend has no option."""
    from npugraph_ex._acl_concrete_graph import static_kernel

    original = static_kernel.safe_resolve_output_dir
    return patch.object(
        static_kernel, "safe_resolve_output_dir", lambda given: original(given or str(folder))
    )


@contextlib.contextmanager
def noting_compiles(note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` for each piece that vllm-ascend compiles, even in what vLLM counts as a load."""
    from vllm_ascend.compilation import compiler_interface

    with contextlib.ExitStack() as stack:
        for name in ("npugraph_ex_compile", "fusion_pass_compile"):
            stack.enter_context(_noting(compiler_interface, name, lambda *given, **more: note()))
        yield


@contextlib.contextmanager
def noting_replays(model_runner: Any, note: Callable[[int], None]) -> Iterator[None]:
    """Calls `note` with the tokens of each full or piecewise graph that runs, padding included."""
    from vllm.forward_context import get_forward_context

    def note_full(manager: Any, desc: Any) -> None:
        note(desc.num_tokens)

    def note_piecewise(*given: Any, **more: Any) -> None:
        note(get_forward_context().batch_descriptor.num_tokens)

    with contextlib.ExitStack() as stack:
        if manager := getattr(model_runner, "cudagraph_manager", None):
            stack.enter_context(_noting(type(manager), "run_fullgraph", note_full))
            stack.enter_context(_noting(type(manager), "run_pw_graph", note_piecewise))
        yield


def _noting(owner: Any, name: str, note: Callable[..., None]) -> AbstractContextManager[Any]:
    original = getattr(owner, name)

    def noted(*arguments: Any, **keywords: Any) -> Any:
        note(*arguments, **keywords)
        return original(*arguments, **keywords)

    return patch.object(owner, name, noted)


async def call_every_worker(engine: Any, method: str) -> list[Any]:
    """Unlike `collective_rpc`, this also returns the results of the other data-parallel ranks."""
    given = method, None, (), None
    by_engine = await engine.engine_core.call_utility_all_async("collective_rpc", *given)
    return [result for results in by_engine for result in results]
