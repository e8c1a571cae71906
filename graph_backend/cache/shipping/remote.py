"""Storage at an fsspec URL. Every wait for it is bounded."""

import concurrent.futures
import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from graph_backend._errors import (
    NO_ROOM,
    DamagedError,
    RemoteError,
    SettingError,
    summary,
    without_credentials,
)
from graph_backend.cache import trust
from graph_backend.settings import parsing as parse

T = TypeVar("T")
_FOLDER = "ascend-graph"  # so that a cache root at the same URL is never mistaken for a remote
_CHUNK = 4 * 2**20
_S3_PART = 50 * 2**20  # s3fs sends a large file in parts of this size


class _Refusal(Exception):
    """A cause in our own words, which are safe to show."""


class Remote:
    def __init__(self, url: str, timeout: float) -> None:
        import fsspec

        try:
            url = parse.remote("the remote", url)
        except SettingError as error:
            raise RemoteError(str(error)) from None
        self._is_folder, self._timeout = url.startswith("/"), timeout
        self.url = url if self._is_folder else without_credentials(url)
        self._has_credentials = self.url != url
        self._etags: dict[str, str] = {}
        try:
            fsspec.get_filesystem_class("file" if self._is_folder else url.split(":")[0])
        except (ImportError, ValueError) as error:
            fix = "install ascend-graph[s3]" if url.startswith("s3") else "check the URL"
            raise RemoteError(f"cannot use {self.url} ({self._cause(error)}); {fix}") from None
        with self._required():
            self._files, root = self._bounded(lambda: fsspec.core.url_to_fs(url))
        self._root = f"{root.rstrip('/')}/{_FOLDER}"

    def check_as_source(self, *, is_signed: bool) -> None:
        """Raises if it is a folder that nothing should be loaded from."""

        def why_not() -> str | None:
            root = Path(self._root)
            if not root.exists() and root.with_name("entries").exists():
                return "it is a cache folder; `push` from it, or use GRAPH_CACHE_READONLY_DIRS"
            try:
                for folder in () if is_signed else ("", "entries", "direct", "objects"):
                    with contextlib.suppress(FileNotFoundError):
                        trust.owner(root, root / folder)
            except trust.Planted as error:
                return str(error)
            return None

        if self._is_folder and (reason := self._bounded(why_not)):
            raise RemoteError(f"cannot use {self.url} as a remote: {reason}")

    def sizes(self, folder: str) -> Mapping[str, int]:
        def listed() -> Any:
            self._files.invalidate_cache()
            path = f"{self._root}/{folder}"
            try:
                found = self._files.find(path, detail=True)
            except FileNotFoundError:
                self._refuse_if_s3()
                raise
            if not found:
                self._files.ls(path)  # raises what `find` passes over, such as a lack of rights
            return found

        try:
            found = self._bounded(listed)
        except FileNotFoundError:
            return {}
        start = f"/{_FOLDER}/"
        named = {path.rpartition(start)[2]: info for path, info in found.items()}
        self._etags |= {name: str(info.get("ETag", "")).strip('"') for name, info in named.items()}
        return {name: int(info["size"] or 0) for name, info in named.items()}

    def vouches_for(self, name: str, content: Iterable[bytes]) -> bool:
        """Whether the listing shows that a file has this content. S3 lists MD5s, as ETags."""
        etag = self._etags.get(name, "")
        return bool(etag) and etag == _etag(content, in_parts="-" in etag)

    def read(self, name: str) -> Iterator[bytes]:
        # With its cache, s3fs reads 50 MiB ahead in the time that one chunk is given.
        unbuffered = functools.partial(self._files.open, mode="rb", cache_type="none")
        try:
            with self._bounded(lambda: unbuffered(f"{self._root}/{name}")) as file:
                while chunk := self._bounded(lambda: file.read(_CHUNK)):
                    yield chunk
        except FileNotFoundError as error:
            raise DamagedError(f"{name} is missing") from error

    def write(self, name: str, content: bytes) -> None:
        self._put(name, len(content), lambda target: self._files.pipe_file(target, content))

    def write_file(self, name: str, path: Path) -> None:
        self._put(name, path.stat().st_size, functools.partial(self._files.put_file, str(path)))

    def _put(self, name: str, size: int, send: Callable[[str], object]) -> None:
        path = f"{self._root}/{name}"

        def put() -> None:
            try:
                send(path)
            except FileNotFoundError:
                self._refuse_if_s3()
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
                send(path)

        def put_or_remove() -> None:
            try:
                put()
            except OSError as error:
                if self._is_folder and error.errno in NO_ROOM:
                    with contextlib.suppress(OSError):
                        os.unlink(path)  # it is cut short, and each `pull` would stumble on it
                raise

        with self._required():
            self._bounded(put_or_remove, times=1 + size // _CHUNK)

    @contextlib.contextmanager
    def _required(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self._failure(error) from None

    def _refuse_if_s3(self) -> None:
        """There, the only folder that can be missing is the bucket, which is not ours to make."""
        if "s3" in self._files.protocol:
            raise _Refusal("no such bucket") from None

    def _bounded(self, call: Callable[[], T], times: int = 1) -> T:
        """In a thread that can be left behind: clients retry for minutes, and mounts hang."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return result.result(self._timeout * times)
        except FileNotFoundError:
            raise
        except Exception as error:
            late = _Refusal(f"no answer in {self._timeout * times:g} s")
            raise self._failure(error if result.done() else late) from None

    def _failure(self, error: Exception) -> RemoteError:
        """Raise it from None, since the client's own error may quote the credentials."""
        cause = self._cause(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return RemoteError(f"cannot write to {self.url} ({cause}); make room there")
        if self._is_folder:
            return RemoteError(f"cannot use {self.url} ({cause}); check the folder and its rights")
        return RemoteError(
            f"cannot reach {self.url} ({cause}); check the URL, the network and the credentials"
        )

    def _cause(self, error: Exception) -> str:
        if isinstance(error, _Refusal):
            return str(error)
        number = error.errno if isinstance(error, OSError) else None
        if isinstance(number, int) and number > 0 and (self._is_folder or self._has_credentials):
            return os.strerror(number)
        # Clients quote any part of a URL, in any encoding, so none of their text is safe.
        return type(error).__name__ if self._has_credentials else summary(error)


def _etag(chunks: Iterable[bytes], *, in_parts: bool) -> str:
    """The size of the chunks must divide that of a part."""
    md5 = functools.partial(hashlib.md5, usedforsecurity=False)
    parts, size = [md5()], 0
    for chunk in chunks:
        if in_parts and size >= _S3_PART * len(parts):
            parts.append(md5())
        parts[-1].update(chunk)
        size += len(chunk)
    if not in_parts:
        return parts[0].hexdigest()
    return f"{md5(b''.join(part.digest() for part in parts)).hexdigest()}-{len(parts)}"
