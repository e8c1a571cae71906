"""All that differs by the release of vLLM or vllm-ascend, and each private name that we use.

An upgrade has this one file to check. A difference is told by what a release has, and its number
only says whether we have tested it. Each patch raises if its target is gone. Every vLLM process
imports this module, on any release, so torch and vLLM are imported only where they are used.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from graph_backend import _versions

Factors = dict[str, Any]
_DECODE_SIZES = "decode_cudagraph_capture_request_sizes"  # since 0.35


def why_untested(version: str | None = None) -> str | None:
    """Says why we keep out of the graphs of this version of vLLM: by default, the imported one."""
    return _why_not_among(_versions.VLLM, version)


def why_no_own_capture(version: str | None = None) -> str | None:
    return _why_not_among([_versions.VLLM_FOR_OWN_CAPTURE], version)


def _why_not_among(releases: Sequence[str], version: str | None) -> str | None:
    version = version or str(getattr(sys.modules["vllm"], "__version__", "an unknown release"))
    if _versions.release(version)[:2] in map(_versions.release, releases):
        return None
    listed = " or ".join(filter(None, [", ".join(releases[:-1]), releases[-1]]))
    return f"that needs vLLM {listed}, and {version} is installed"


def has_own_graph_mode() -> bool:
    """Whether vllm-ascend acts on our keys itself, as its releases with torchair did."""
    settings = _ascend_config_module()
    return settings is None or hasattr(settings, "TorchairGraphConfig")


def refuses_unknown_keys() -> bool:
    """Whether vllm-ascend checks `additional_config` against a schema."""
    return dataclasses.is_dataclass(getattr(_ascend_config_module(), "AscendConfig", None))


def _ascend_config_module() -> Any:
    with contextlib.suppress(ImportError):  # the first releases have none
        return importlib.import_module("vllm_ascend.ascend_config")
    return None


def server_argument_parser(program: str) -> Any:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # The command imports it from wherever this release keeps it.
    serve = importlib.import_module("vllm.entrypoints.cli.serve")
    return serve.make_arg_parser(FlexibleArgumentParser(prog=program))


def request_errors() -> tuple[type[Exception], ...]:
    """Returns the errors with which the engine refuses a request, and goes on."""
    from vllm import exceptions

    return ValueError, getattr(exceptions, "VLLMClientError", ValueError)


def environment_factors() -> Factors:
    from vllm import envs

    return dict(inspect.unwrap(envs.compile_factors)())


def config_factors(vllm_config: Any) -> Factors:
    """Returns the settings that vLLM hashes, by group, as 0.35 does."""
    if hasattr(vllm_config, "compile_factors"):
        return dict(inspect.unwrap(type(vllm_config).compile_factors)(vllm_config))
    # An earlier release gives only hashes. Without the hashing, most groups give their factors.
    modules = [module for name, module in [*sys.modules.items()] if name.startswith("vllm.config.")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            if "hash_factors" in vars(module):
                stack.enter_context(patch.object(module, "hash_factors", dict))
        groups = {f.name: getattr(vllm_config, f.name) for f in dataclasses.fields(vllm_config)}
        found = {
            name.removesuffix("_config"): group.compute_hash()
            for name, group in groups.items()
            if hasattr(group, "compute_hash")
        }
        return found | _factors_that_hashes_lack(vllm_config, found["model"])


def _factors_that_hashes_lack(vllm_config: Any, of_model: Factors) -> Factors:
    """These groups hash too little, or name nothing of what they hash."""
    from vllm.config.utils import get_hash_factors

    def some(group: Any, names: str) -> Factors:
        return {name: getattr(group, name) for name in names.split()}

    def whole(model: Any, factors: Factors) -> Factors:
        # vLLM takes a transformers config for a dataclass, and so misses what it does not declare.
        configs = some(model, "hf_config hf_text_config").items()
        return factors | {name: each.to_json_string() for name, each in configs}

    model, speculative = vllm_config.model_config, vllm_config.speculative_config
    found = {
        "model": whole(model, of_model),
        "scheduler": some(vllm_config.scheduler_config, "max_num_seqs max_num_batched_tokens"),
    }
    if lora := vllm_config.lora_config:
        found["lora"] = get_hash_factors(lora, {"max_cpu_loras", "default_mm_loras"})
    if multimodal := model.multimodal_config:
        found["multimodal"] = some(multimodal, "enable_mm_embeds video_pruning_rate") | {
            "encoder": multimodal.compute_hash(),
            "limits": {k: multimodal.get_limit_per_prompt(k) for k in multimodal.limit_per_prompt},
        }
    if speculative:
        found["speculative"] = some(speculative, "disable_padded_drafter_batch parallel_drafting")
        if draft := speculative.draft_model_config:
            found["speculative"]["model"] = whole(draft, draft.compute_hash())
    return found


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

    runner = worker.model_runner  # the second generation of runners has another name for it
    drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    draft = getattr(drafter, "model", None)
    if hasattr(draft, "unwrap"):  # it lies in an ACL graph's wrapper
        draft = draft.unwrap()  # type: ignore[union-attr]
    return [model for model in (worker.get_model(), draft) if isinstance(model, torch.nn.Module)]


def kv_cache_layers(worker: Any) -> list[tuple[int, int]]:
    """Returns the bytes that each layer needs for one page, and for one sequence."""
    if hasattr(worker, "get_kv_cache_layer_configs"):
        layers = [(each.spec, each) for each in worker.get_kv_cache_layer_configs().values()]
    else:
        layers = [(spec, spec) for spec in worker.model_runner.get_kv_cache_spec().values()]
    config = worker.vllm_config
    return [(spec.page_size_bytes, each.max_memory_usage_bytes(config)) for spec, each in layers]


def kv_cache_bytes(kv_cache_config: Any) -> int:
    """Tensors with an offset are views of one buffer, and each has that buffer's size."""
    tensors = kv_cache_config.kv_cache_tensors
    total = max if any(hasattr(tensor, "offset") for tensor in tensors) else sum
    return int(total([tensor.size for tensor in tensors]))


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


def tokens_per_request(vllm_config: Any) -> int:
    """Returns how many tokens a request has in a decode step."""
    return 1 + int(vllm_config.num_speculative_tokens)


def decode_sizes(vllm_config: Any) -> tuple[int, ...]:
    """Returns the numbers of requests for which the engine captures a decode step."""
    compilation = vllm_config.compilation_config
    if hasattr(compilation, _DECODE_SIZES):
        return tuple(getattr(compilation, _DECODE_SIZES) or ())
    # One list has the tokens of decode steps and of prefills.
    each, most = tokens_per_request(vllm_config), vllm_config.scheduler_config.max_num_seqs
    sizes = compilation.cudagraph_capture_sizes or ()
    # The engine rounds each up to whole requests, and drops those that then exceed the largest.
    rounded = (-(-tokens // each) for tokens in sizes)
    return tuple(sorted({min(count, most) for count in rounded if count * each <= max(sizes)}))


@contextlib.contextmanager
def with_decode_sizes(vllm_config: Any, sizes: Sequence[int]) -> Iterator[None]:
    """Surrounds the platform's choice of sizes, so that those for prefills stay."""
    compilation = vllm_config.compilation_config
    if hasattr(compilation, _DECODE_SIZES):
        yield
        if compilation.cudagraph_capture_sizes:  # otherwise there are no graphs
            setattr(compilation, _DECODE_SIZES, list(sizes))
            compilation.max_decode_cudagraph_capture_requests = None
            compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
            vllm_config._set_cudagraph_sizes()
        return
    # These go first, since the platform drops those that its ranks cannot share evenly.
    tokens = [size * tokens_per_request(vllm_config) for size in sizes]
    larger = [size for size in compilation.cudagraph_capture_sizes or () if size > tokens[-1]]
    compilation.cudagraph_capture_sizes = tokens + larger
    compilation.max_cudagraph_capture_size = None
    yield


def forget_variables() -> None:
    """Makes vLLM read its variables again. It caches them once an engine has started."""
    from vllm import envs

    if envs._is_envs_cache_enabled():
        envs.__getattr__.cache_clear()


@contextlib.contextmanager
def hashing(
    of_environment: Callable[[], Factors], of_config: Callable[[Any], Factors | None]
) -> Iterator[None]:
    """Makes vLLM name its compile cache's folders by these factors, and sources by content.

    Where `of_config` gives None, as for another engine in this process, vLLM's own factors count.
    """
    from vllm import envs
    from vllm.compilation import backends, caching
    from vllm.config import VllmConfig
    from vllm.config.utils import hash_factors

    has_factors = hasattr(VllmConfig, "compile_factors")
    original = getattr(VllmConfig, name := "compile_factors" if has_factors else "compute_hash")

    @functools.wraps(original)
    def config(vllm_config: Any, *given: Any, **more: Any) -> Any:
        if (factors := of_config(vllm_config)) is None:
            return original(vllm_config, *given, **more)
        return factors if has_factors else hash_factors(factors)

    @functools.wraps(envs.compile_factors)
    def environment() -> Factors:
        return of_environment()

    def sources(contents: Any) -> list[str]:
        # Generated code has no hash. A trace lists it and a load does not, which would miss.
        return sorted(each["hash"] for each in caching.get_code_factors(contents) if "hash" in each)

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(VllmConfig, name, config))
        stack.enter_context(patch.object(envs, "compile_factors", environment))
        if hasattr(backends, "get_code_factors"):
            stack.enter_context(patch.object(backends, "get_code_factors", sources))
        yield


def is_trace_of_one_process(path: Path) -> bool:
    """Whether a file of the compile cache is a trace with a Triton kernel in it.

    It has only the kernel's index in a table of its process. In another process the load fails,
    or finds whichever kernel has that index there.
    """
    return "torch_aot_compile" in path.parts and b"triton_kernel_wrapper" in path.read_bytes()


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

    compilation = getattr(get_ascend_config(), "ascend_compilation_config", None)
    return bool(getattr(compilation, "enable_static_kernel", False))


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
def noting_replays(model_runner: Any, note: Callable[[int | None], None]) -> Iterator[None]:
    """Calls `note` with the tokens of each graph that runs, padding included. None means eager."""
    from vllm.forward_context import get_forward_context

    def note_full(manager: Any, desc: Any) -> None:
        note(desc.num_tokens)

    def note_piecewise(*given: Any, **more: Any) -> None:
        note(get_forward_context().batch_descriptor.num_tokens)

    def dispatch(original: Callable[..., Any], *given: Any, **more: Any) -> Any:
        mode, batch = chosen = original(*given, **more)
        note(None if mode.name == "NONE" else batch.num_tokens)
        return chosen

    with contextlib.ExitStack() as stack:
        # The first generation of runners has a dispatcher, and the second a manager.
        if dispatcher := getattr(model_runner, "cudagraph_dispatcher", None):
            noted = functools.partial(dispatch, dispatcher.dispatch)
            stack.enter_context(patch.object(dispatcher, "dispatch", noted))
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
    import asyncio

    client, given = engine.engine_core, ("collective_rpc", method, None, (), None)
    calls = (client._call_utility_async(*given, engine=each) for each in client.core_engines)
    by_engine = await asyncio.gather(*calls)
    return [result for results in by_engine for result in results]
