"""Every error that the package raises. Each message names the cause and the fix."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_EXHAUSTED = (*NO_ROOM, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class GraphError(Exception):
    """The base of every error that ascend-graph raises."""


class SettingError(GraphError, ValueError):
    """An option, a variable or a configuration file has a value that cannot be used."""


class VersionError(GraphError):
    """A library that is installed is too old, or has lost something that is used."""


class InputError(GraphError, ValueError):
    """A prompt or a graph's arguments do not fit what was set up."""


class ModelError(GraphError):
    """A model cannot be loaded, or cannot be served correctly."""


class TraceError(GraphError):
    """A model's forward pass cannot be recorded as a graph."""


class CompileError(GraphError):
    """The compiler failed, or built a graph that disagrees with the model."""


class CacheError(GraphError):
    """The cache cannot do what was asked of it."""


class CacheMissError(CacheError):
    """A graph is missing, and compiling was ruled out."""


class DamagedError(CacheError):
    """A stored file is missing, or is not what was written."""


class UntrustedError(CacheError):
    """A bundle or a remote entry lacks the signature that is required."""


class RemoteError(CacheError):
    """A remote cache cannot be reached."""


class UnknownToolchainError(CacheError):
    """A part of the toolchain cannot be identified, so no key can tell it from another."""


class UnknownFormatError(CacheError):
    """A stored file is whole, but is not what belongs in its place. It is left alone."""


class NewerFormatError(UnknownFormatError):
    """A stored file comes from a later release."""


def is_out_of_resources(error: BaseException) -> bool:
    """Memory, disk or file handles: no fault of the graph or the model that was running."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, OSError):
        return error.errno in _EXHAUSTED
    # The CPU's allocator, and the NPU's runtime, raise a plain RuntimeError.
    text = str(error).lower()
    is_allocation = "can't allocate memory" in text or "out of memory" in text
    return isinstance(error, RuntimeError) and is_allocation


@contextlib.contextmanager
def writing_to(path: object) -> Iterator[None]:
    """Names the file in the error of a full disk, which `write` and `close` do not."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


def without_credentials(url: str) -> str:
    """A URL as it may be shown. People paste passwords unescaped, so those may hold any sign."""
    found = re.match(r"(.*?:/+)(.*)", url, re.DOTALL)
    if not found:
        return url
    user, _, place = found[2].rpartition("@")
    if re.search("[?#]", user):  # the last @ may be inside a token
        return f"{found[1]}..."
    return found[1] + re.split("[?#]", place)[0]


def s3_answer(error: BaseException | None) -> dict[str, str]:
    """Returns the `Code` and `Message` of the S3 server's answer that caused an error, if any."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):
            return dict(response.get("Error", {}))
        error = error.__cause__
    return {}


def summary(error: BaseException) -> str:
    """The first line of someone else's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    first = lines[0] if lines else ""
    return first if isinstance(error, GraphError) else f"{type(error).__name__}: {first}"
