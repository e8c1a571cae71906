"""Models from ModelScope, which vLLM's users choose with VLLM_USE_MODELSCOPE."""

import contextlib
import functools
import os
import sys
from pathlib import Path

from graph_backend._errors import ModelError, summary
from graph_backend._log import logger

_OTHER_FORMATS = ["*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack", "consolidated*"]
_PICKLED = "*.bin"


def download(name: str, revision: str | None) -> Path:
    """Returns a folder with the whole checkpoint.

    ModelScope updates that folder in place, so its files would not agree if only some were fetched.
    """
    try:
        from modelscope.hub.snapshot_download import snapshot_download
    except ImportError as error:
        raise ModelError(
            "VLLM_USE_MODELSCOPE needs ModelScope's library; install ascend-graph[modelscope]"
        ) from error
    from huggingface_hub.constants import HF_HUB_OFFLINE  # vLLM applies it to ModelScope too

    fetch = functools.partial(snapshot_download, name, revision, local_files_only=HF_HUB_OFFLINE)
    cached = before = None
    with contextlib.suppress(Exception):
        before = _stamps(cached := Path(fetch(local_files_only=True)))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # some releases print their progress there
            folder = Path(fetch(ignore_patterns=[*_OTHER_FORMATS, _PICKLED]))
            if not any(folder.glob("*.safetensors")):
                fetch(ignore_patterns=_OTHER_FORMATS)
    except Exception as error:
        cause = summary(error).rstrip(".")
        # An update that has got halfway leaves files of two versions.
        if not (cached and (cached / "config.json").exists() and _stamps(cached) == before):
            fix = "it is no folder here, so check its name" + " and revision" * bool(revision)
            raise ModelError(f"cannot get {name} from ModelScope ({cause}); {fix}") from error
        logger.warning("using the cached %s, since ModelScope has failed (%s)", name, cause)
        return cached
    if not (folder / "config.json").exists():
        raise ModelError(f"{name} on ModelScope has no config.json; give a checkpoint's name")
    return folder


def _stamps(folder: Path) -> dict[str, int]:
    files = (each for each in os.scandir(folder) if not each.name.startswith("."))
    return {each.name: each.stat().st_mtime_ns for each in files}
