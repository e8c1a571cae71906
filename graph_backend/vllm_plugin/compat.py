"""Every private name of vLLM's and vllm-ascend's that we use: an upgrade has one file to check.

Each patch raises if its target is gone.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

Factors = dict[str, Any]


def local_collectives(group: Any) -> AbstractContextManager[Any]:
    """The group's collectives give results of the right shape, and wait for no other rank."""
    ranks = group.world_size
    return patch.multiple(
        group,
        _all_reduce_out_place=torch.clone,
        _all_gather_out_place=lambda x, dim: torch.cat([x] * ranks, dim),
        _reduce_scatter_out_place=lambda x, dim: x.chunk(ranks, dim)[0].clone(),
    )


def kv_cache_allocator(allocate: Callable[..., torch.Tensor]) -> AbstractContextManager[Any]:
    from vllm.v1.worker import utils

    return patch.object(utils, "_allocate_kv_cache_buffer", allocate)


def set_cpu_op(name: str, function: Callable[..., Any]) -> None:
    from vllm import _cpu_ops

    getattr(_cpu_ops, name)
    setattr(_cpu_ops, name, function)


def set_decode_sizes(vllm_config: Any, sizes: list[int]) -> None:
    """After the platform has chosen all sizes, so that those for prefills stay as they are."""
    compilation = vllm_config.compilation_config
    compilation.decode_cudagraph_capture_request_sizes = sizes
    compilation.max_decode_cudagraph_capture_requests = None
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    vllm_config._set_cudagraph_sizes()


def forget_variables() -> None:
    """An earlier engine in this process has made vLLM remember them."""
    from vllm import envs

    if envs._is_envs_cache_enabled():
        envs.__getattr__.cache_clear()


@contextlib.contextmanager
def hashing(
    of_environment: Callable[[], Factors], of_config: Callable[[Any], Factors]
) -> Iterator[None]:
    """vLLM names its compile cache's folders after these factors, and after sources by content."""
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
    """In place of the working folder. vllm-ascend passes on no option for this."""
    from npugraph_ex._acl_concrete_graph import static_kernel

    original = static_kernel.safe_resolve_output_dir
    return patch.object(
        static_kernel, "safe_resolve_output_dir", lambda given: original(given or str(folder))
    )


@contextlib.contextmanager
def noting_compiles(note: Callable[[], None]) -> Iterator[None]:
    """Of a piece of a graph. vllm-ascend also compiles inside what vLLM counts as a load."""
    from vllm_ascend.compilation import compiler_interface

    with contextlib.ExitStack() as stack:
        for name in ("npugraph_ex_compile", "fusion_pass_compile"):
            stack.enter_context(_noting(compiler_interface, name, lambda *given, **more: note()))
        yield


@contextlib.contextmanager
def noting_replays(model_runner: Any, note: Callable[[int], None]) -> Iterator[None]:
    """`note` gets the tokens of each full or piecewise graph that runs, padding included."""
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
    """`collective_rpc` gives the results of the first data-parallel rank alone."""
    given = method, None, (), None
    by_engine = await engine.engine_core.call_utility_all_async("collective_rpc", *given)
    return [result for results in by_engine for result in results]
