"""Options that several commands share. Values stay text until our own parsers see them."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from graph_backend import config
from graph_backend.cache.layout import Layout


def text(flag: str, metavar: str, meaning: str, panel: str | None = None) -> Any:
    return typer.Option(flag, metavar=metavar, help=meaning, rich_help_panel=panel)


CacheDir = Annotated[
    str | None,
    text("--cache-dir", "DIR", "The cache. Default: GRAPH_CACHE_DIR, else your cache folder."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Model = Annotated[str | None, text("--model", "NAME", "Only this model's entries.")]

_MODEL_OPTIONS = {
    "model": ("NAME", "A name on the Hugging Face hub, or a folder."),
    "batch_sizes": ("1,2,4", "The sizes that get a graph. Default: powers of two."),
    "max_num_seqs": ("N", "Sequences in one step. Default: the largest batch size, or 8."),
    "max_model_len": ("N", "Tokens in a prompt and its reply. Default: the model's limit."),
    "dtype": ("DTYPE", "auto, float32, bfloat16 or float16."),
    "block_size": ("N", "Tokens in a KV block. Default: 16 on a CPU, 128 on an NPU."),
    "device": ("DEVICE", "auto, cpu, npu or npu:<index>."),
    "compiler": ("NAME", f"One of {', '.join(config.COMPILERS)}."),
    "gpu_memory_utilization": ("SHARE", "The share of memory to use. Default: 0.9."),
    "kv_cache_memory_bytes": ("SIZE", "The exact size of the KV cache."),
    "kv_budget": ("SIZE", "Stands in for the measured free memory, to warm for another device."),
    "additional_config": ("JSON", "As in vLLM."),
    "config": ("FILE", "A YAML file of these options. Flags override it."),
}


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that describe a deployment. The command gets them as its first argument."""
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                str | None, text(f"--{name.replace('_', '-')}", metavar, meaning, "Model")
            ],
        )
        for name, (metavar, meaning) in _MODEL_OPTIONS.items()
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command({name: given.pop(name) for name in _MODEL_OPTIONS}, **given)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def layout(cache_dir: str | None) -> Layout:
    return Layout(config.cache_root(cache_dir))


def model_label(model: str | None) -> str | None:
    """Entries name a local model by its absolute path."""
    if model is None:
        return None
    folder = os.path.expanduser(model)
    return os.path.abspath(folder) if os.path.isdir(folder) or model[:1] in ("/", ".") else model
