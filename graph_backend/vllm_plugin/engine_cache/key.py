"""The keys of the engine's folders: its own factors, and all that those leave out.

Left out on purpose: where the model, the sources and the pod are; the KV-cache size, since a kernel
that depends on it has a key of its own inside its folder; and this package's version.
"""

import functools
import importlib.util
import inspect
import json
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from graph_backend import _versions
from graph_backend._identity import content_digest
from graph_backend.cache.key import digest_json
from graph_backend.devices import npu
from graph_backend.vllm_plugin import NAME, factors

_BY_VERSION = ("torch", "transformers", "triton-ascend", "triton")
_REMOTE_CODE = "transformers_modules"
_NO_HELPER = re.compile(r"builtins|torch\b|vllm\.config\b|.*\.(configs\.|configuration_)")


def of_software() -> dict[str, str]:
    """Touches no device."""
    versions = (*_BY_VERSION, "vllm", "vllm-ascend", "torch-npu", "ascendnpu-ir")
    plugins = (
        entry.module.partition(".")[0]
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for entry in metadata.entry_points(group=group)
        if entry.name != NAME
    )
    return {
        "python": f"{sys.implementation.cache_tag} {platform.machine()}",
        **{name: _versions.installed(name) or "absent" for name in versions},
        **sources({"vllm", *plugins, *_without_version()}),
    }


def _without_version() -> Iterator[str]:
    """Packages that can be imported though pip has not installed them, as from a checkout."""
    for package in ("torch", "transformers", "triton"):
        has_version = any(map(_versions.installed, (package, f"{package}-ascend")))
        if not has_version and importlib.util.find_spec(package):
            yield package


def of_worker(vllm_config: Any, rank: int) -> dict[str, str]:
    """Once its device is set."""
    parallel, transfer = vllm_config.parallel_config, vllm_config.kv_transfer_config
    speculative = vllm_config.speculative_config
    return {
        **of_software(),
        **npu.identity(),  # torch-npu, CANN, the driver and the chip
        **factors.named("vllm", factors.of_config(vllm_config)),
        **factors.named("env", factors.of_environment()),
        "rank": f"{rank} of {parallel.world_size}",
        "data_parallel_rank": str(parallel.data_parallel_index),
        "enforce_eager": str(vllm_config.model_config.enforce_eager),
        "kv_role": str(transfer and transfer.kv_role),
        "speculation": str(speculative and (speculative.method, speculative.enforce_eager)),
        "num_speculative_tokens": str(vllm_config.num_speculative_tokens),
        "deterministic": str(torch.are_deterministic_algorithms_enabled()),
    }


def of_models(
    models: Iterable[torch.nn.Module], device: torch.device, vllm_config: Any
) -> dict[str, str]:
    """What vLLM's key knows only by the checkpoint's path: its quantisation, and its code."""
    modules = [each for model in models for each in model.named_modules()]
    parts = [(name, part) for name, module in modules for part in _with_quant_methods(module)]
    layers = [(name, type(part).__qualname__, _constants(part)) for name, part in parts]
    owners = {kind.__module__ for _, part in parts for kind in type(part).__mro__}
    packages = {
        name.rpartition(".")[0] if name.startswith(_REMOTE_CODE) else name.partition(".")[0]
        for name in owners
    }
    return {
        "device": str(device),  # the engine's stored graphs name it
        "layers": digest_json(layers),
        **sources(packages - {*_BY_VERSION, *sys.stdlib_module_names}),
        **_seldom_read(_with_helpers(owners), vllm_config),
    }


def _with_helpers(modules: set[str]) -> set[str]:
    """Adds the modules that these import from. Those of configurations only declare settings."""
    imported = (
        each.__name__ if inspect.ismodule(each) else each.__module__
        for name in modules
        for each in list(getattr(sys.modules.get(name), "__dict__", {}).values())
        if inspect.ismodule(each) or inspect.isfunction(each) or inspect.isclass(each)
    )
    return modules | {name for name in map(str, imported) if not _NO_HELPER.match(name)}


def _seldom_read(modules: set[str], vllm_config: Any) -> dict[str, str]:
    """Returns those of `factors.SELDOM_READ` that the code of these modules names."""
    files = {getattr(sys.modules.get(name), "__file__", None) or "" for name in modules}
    code = b"".join(Path(file).read_bytes() for file in files if file.endswith(".py"))
    models = factors.model_configs(vllm_config)
    configs = [config for model in models for config in (model.hf_config, model.hf_text_config)]
    return {
        f"config.{name}": json.dumps([getattr(config, name, None) for config in configs])
        for name in factors.SELDOM_READ
        if re.search(rb"""[.'"]%s\b""" % name.encode(), code)
    }


def sources(packages: Iterable[str]) -> dict[str, str]:
    # Remote code is named after the checkpoint's folder, which may move.
    found: dict[str, list[str]] = {}
    for name in packages:
        found.setdefault(name.partition(".")[0], []).append(_source(name))
    return {f"source of {name}": digest_json(sorted(each)) for name, each in found.items()}


@functools.cache
def _source(package: str) -> str:
    module = sys.modules.get(package)
    if not (places := list(getattr(module, "__path__", ()))):
        spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
        own = getattr(module, "__file__", None) or (spec and spec.origin)
        places = list((spec and spec.submodule_search_locations) or [own])
    if None in places:
        raise LookupError(f"the module {package} has no source file")
    return digest_json([content_digest(place) for place in places])


def _with_quant_methods(module: object) -> Iterator[object]:
    seen = set()
    while module is not None and id(module) not in seen:
        yield module
        seen.add(id(module))
        module = getattr(module, "__dict__", {}).get("quant_method")


def _constants(part: object) -> dict[str, str]:
    """Dynamo writes a float into the graph, and a checkpoint's scales become floats."""
    members = dict(getattr(part, "__dict__", {}))
    if isinstance(part, torch.nn.Module):
        members.update(part.named_parameters(recurse=False))
        members.update(part.named_buffers(recurse=False))
    return {
        name: repr(value) if isinstance(value, float) else f"{value.dtype} {list(value.shape)}"
        for name, value in members.items()
        if isinstance(value, float | torch.Tensor)
    }
