"""What a model's name stands for: a folder, or a repository on the hub or on ModelScope."""

import contextlib
import functools
import os
import re
import uuid
from pathlib import Path

from graph_backend._errors import ModelError, SettingError, summary
from graph_backend.runner.start import modelscope_hub
from graph_backend.settings import from_variable

ADAPTER_CONFIG = "adapter_config.json"
MERGE_FIX = "merge it into its base model with peft's merge_and_unload, and give the saved result"


class ModelName:
    """A folder's absolute path, or a name on the hub.

    Each start has one of its own. It asks the hub once which commit the revision stands for, so
    that all of the start's files are from that commit.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        folder = Path(os.path.expanduser(name))
        is_local = os.path.isdir(folder)
        lacks_config = is_local and not (folder / "config.json").exists()
        if lacks_config and (folder / ADAPTER_CONFIG).exists():
            raise ModelError(f"{name} holds only an adapter; {MERGE_FIX}")
        if lacks_config or os.path.isfile(folder):
            raise ModelError(f"{name} is no folder with a config.json; give a checkpoint's folder")
        if not is_local and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise ModelError(f"there is no folder {name}; give a checkpoint's folder or hub name")
        if is_local and revision:
            raise SettingError(f"{name} is a folder, which has no revisions; leave out revision")
        self._name = os.path.abspath(folder) if is_local else name
        self._revision, self._is_local = revision, is_local
        self._is_on_hub = not (is_local or from_variable("use_modelscope"))

    def __str__(self) -> str:
        return self._name

    @property
    def commit(self) -> str | None:
        """It is None where the folder has all of the checkpoint's files."""
        return self.folder.name if self._is_on_hub else None

    def import_client(self) -> None:
        """It shares modules with torch, and two threads that import the same ones can fail."""
        if self._is_on_hub:
            import huggingface_hub.file_download  # noqa: F401

    @functools.cached_property
    def folder(self) -> Path:
        """For a name on the hub, it has the files that have been downloaded so far."""
        if self._is_local:
            return Path(self._name)
        if not self._is_on_hub:
            return modelscope_hub.download(self._name, self._revision)
        from huggingface_hub import errors

        try:
            return _download_config(str(self), self._revision or "main").parent
        except Exception as error:
            fix = "it is no folder here, so check its hub name"
            fix += " and revision" if self._revision else ""
            if isinstance(error, errors.EntryNotFoundError) and hasattr(error, "response"):
                fix = f"it has no config.json. If it is an adapter, {MERGE_FIX}"
            cause = summary(error).rstrip(".")
            raise ModelError(f"cannot load the configuration of {self} ({cause}); {fix}") from error


def _download_config(name: str, revision: str) -> Path:
    """Given a branch, `hf_hub_download` asks for it twice, and may mix two commits' answers."""
    import huggingface_hub as hub

    def download(wanted: str, *, is_offline: bool = False) -> Path:
        path = hub.hf_hub_download(
            name, "config.json", revision=wanted, local_files_only=is_offline
        )
        return Path(path)

    if re.fullmatch("[0-9a-f]{40}", revision):
        return download(revision)
    try:
        address = hub.hf_hub_url(name, "config.json", revision=revision)
        found = hub.get_hf_file_metadata(address, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:
        with contextlib.suppress(OSError):
            return download(revision, is_offline=True)
        return download(revision)  # which tries again, and says what is wrong
    config = download(found.commit_hash or revision)
    # A later start with no network finds the commit here. The hub's cache may be read-only.
    commit, reference = config.parent.name, config.parents[2] / "refs" / revision
    with contextlib.suppress(OSError):
        if not reference.exists() or reference.read_text() != commit:
            reference.parent.mkdir(parents=True, exist_ok=True)
            written = reference.with_name(f"{reference.name}.{uuid.uuid4().hex}.tmp")
            written.write_text(commit)
            written.replace(reference)
    return config
