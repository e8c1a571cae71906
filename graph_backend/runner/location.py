"""What a model's name stands for: a folder, or a repository on the hub."""

import os
from pathlib import Path

from graph_backend._errors import ModelError, SettingError


def full_name(name: str, revision: str | None) -> str:
    """A folder's absolute path, or the name on the hub."""
    folder = Path(os.path.expanduser(name))
    is_local = os.path.isdir(folder)
    if (is_local and not (folder / "config.json").exists()) or os.path.isfile(folder):
        raise ModelError(f"{name} is no folder with a config.json; give a checkpoint's folder")
    if not is_local and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ModelError(f"there is no folder {name}; give a checkpoint's folder or hub name")
    if is_local and revision:
        raise SettingError(f"{name} is a folder, which has no revisions; leave out revision")
    return os.path.abspath(folder) if is_local else name


def folder_of(name: str, revision: str | None) -> Path:
    """Where its files are. As transformers does, this asks the hub what the revision is now."""
    if os.path.isabs(name):
        return Path(name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", revision=revision)).parent
