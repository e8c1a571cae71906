"""What a model's name stands for: a folder, or a repository on the hub."""

import contextlib
import os
import re
import uuid
from pathlib import Path

from graph_backend._errors import ModelError, SettingError, summary
from graph_backend.settings import Settings

ADAPTER_CONFIG = "adapter_config.json"
MERGE_FIX = "merge it into its base model with peft's merge_and_unload, and give the saved result"


class ModelName(str):
    """A folder's absolute path, or a name on the hub.

    Each start has one of its own. It asks the hub once which commit the revision stands for, so
    that all of the start's files are from that commit.
    """

    revision: str | None = None
    _folder: Path | None = None

    def folder(self) -> Path:
        """Where the files are. For a name on the hub, it has those that were downloaded so far."""
        if self._folder is None:
            self._folder = Path(self) if os.path.isabs(self) else self._snapshot()
        return self._folder

    def commit(self) -> str | None:
        return None if os.path.isabs(self) else self.folder().name

    def _snapshot(self) -> Path:
        from huggingface_hub import errors

        try:
            return _download_config(str(self), self.revision or "main").parent
        except Exception as error:
            fix = "it is no folder here, so check its hub name"
            fix += " and revision" if self.revision else ""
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


def full_name(name: str, revision: str | None) -> ModelName:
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
    found = ModelName(os.path.abspath(folder) if is_local else name)
    found.revision = revision
    return found


def name_in(settings: Settings) -> ModelName:
    """The name that `full_name` gave for this start."""
    assert isinstance(settings.model, ModelName)
    return settings.model
