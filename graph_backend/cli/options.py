"""Options that several commands share. Values stay text until our own parsers see them."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from graph_backend._errors import CacheError, SettingError
from graph_backend.cache import harmless
from graph_backend.cache.storage.local import LocalStorage
from graph_backend.cache.storage.remote import RemoteStorage
from graph_backend.cache.store import Store
from graph_backend.settings import Settings, cache_root, from_variable

_REMOTE_TIMEOUT = 300


def text(flag: str, metavar: str, meaning: str, panel: str | None = None) -> Any:
    return typer.Option(flag, metavar=metavar, help=meaning, rich_help_panel=panel)


CacheDir = Annotated[
    str | None,
    text("--cache-dir", "DIR", "The cache. Default: GRAPH_CACHE_DIR, else your cache folder."),
]
Remote = Annotated[
    str | None, text("--remote", "URL", "A remote in place of the cache: a folder, or s3://...")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Model = Annotated[str | None, text("--model", "NAME", "Only this model's entries.")]

_MODEL_OPTIONS = {
    **{name: source.flag for name, source in Settings.sources().items() if source.flag},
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


def store(cache_dir: str | None, url: str | None, *, signed: bool = False) -> Store:
    """Returns the store that a command looks at or prunes.

    Signatures count only with `signed`, so that a wrong key can hide or remove no entry.
    """
    if url is None:
        folder = LocalStorage(cache_root(cache_dir))
        if reason := folder.why_no_cache():
            raise CacheError(reason)
        return Store(folder)
    if cache_dir is not None:
        raise SettingError("--remote and --cache-dir each name a cache; give only one of them")
    return Store(remote(url), from_variable("signing_key") if signed else None)


def remote(url: str) -> RemoteStorage:
    timeout = from_variable("remote_timeout")
    storage = RemoteStorage(url, _REMOTE_TIMEOUT if timeout is None else timeout)
    storage.require_no_cache()
    return storage


def model_label(model: str | None) -> str | None:
    """Entries name a local model by its absolute path."""
    if model is None:
        return None
    folder = os.path.expanduser(model)
    is_local = os.path.isdir(folder) or model[:1] in ("/", ".")
    return os.path.abspath(folder) if is_local else harmless.label(model)
