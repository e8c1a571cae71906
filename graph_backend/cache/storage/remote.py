"""A remote: a folder or a URL. Every wait for it is bounded, and no error shows a credential."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from graph_backend._errors import (
    NO_ROOM,
    DamagedError,
    RemoteError,
    SettingError,
    s3_answer,
    summary,
    without_credentials,
)
from graph_backend.cache.storage.base import CHUNK_BYTES, FileInfo, Storage
from graph_backend.cache.storage.local import LocalStorage
from graph_backend.settings import parsing as parse

T = TypeVar("T")
_FOLDER = "ascend-graph"  # so that a cache root at the same URL is never mistaken for a remote
_BYTES_IN_A_TIMEOUT = 4 * CHUNK_BYTES
# Large objects go a few at a time, or on a slow link none would arrive within the timeout.
_LARGE_BYTES, _LARGE_AT_ONCE = CHUNK_BYTES // 4, 4
_FILES_IN_A_TIMEOUT = 1000  # a page of S3's listing
_CHECK_THE_URL = "check the URL, the network and the credentials"
_VIRTUAL_HOSTS = "for Huawei's OBS, set `addressing_style = virtual` in the AWS config file"
_FIXES = {
    "NoSuchBucket": f"check the bucket's name; {_VIRTUAL_HOSTS}",
    "NoSuchKey": _VIRTUAL_HOSTS,
    "VirtualHostDomainRequired": _VIRTUAL_HOSTS,
    "XAmzContentSHA256Mismatch": "set AWS_REQUEST_CHECKSUM_CALCULATION=when_required",
}


class RemoteStorage(Storage):
    threads = 32

    def __init__(self, url: str, timeout: float) -> None:
        try:
            url = parse.remote("the remote", url)
        except SettingError as error:
            raise RemoteError(str(error)) from None
        self._timeout, self._is_silent = timeout, False
        self._large = threading.Semaphore(_LARGE_AT_ONCE)
        self._large_writes = threading.Semaphore(_LARGE_AT_ONCE)
        self._folder = LocalStorage(Path(url, _FOLDER)) if url.startswith("/") else None
        self.location = url if self._folder else without_credentials(url)
        self._has_credentials = self.location != url
        self._files = self._folder or self._connect(url)

    def require_no_cache(self) -> None:
        """Refuses a cache's root, and its parent: the default root is named like our folder."""
        if (folder := self._folder) and self._bounded(
            lambda: (
                folder.holds_only(shipped=False)
                or (not folder.root.exists() and folder.root.with_name("entries").exists())
            )
        ):
            raise RemoteError(
                f"cannot use {self.location} as a remote: it is a cache folder, or holds one; "
                "`push` from it, or use GRAPH_CACHE_READONLY_DIRS"
            )

    def require_trusted(self) -> None:
        """Refuses a folder that any user could have made. With signatures, that does not matter."""
        folder = self._folder
        if folder and (reason := self._bounded(lambda: folder.why_untrusted(may_be_open=True))):
            raise RemoteError(f"cannot use {self.location} as a remote: {reason}")

    def walk(self, folder: str, levels: tuple[str, ...]) -> Iterator[tuple[str, FileInfo]]:
        files = self._files.walk(folder, levels)
        while page := self._bounded(lambda: list(islice(files, _FILES_IN_A_TIMEOUT))):
            yield from page

    def read(self, name: str, limit: int) -> Iterator[bytes]:
        chunks = self._files.read(name, limit)
        is_large = name.startswith("objects/") and limit > _LARGE_BYTES
        count = 1 if is_large else 2  # a small file's content and its end then take one wait
        while True:
            with self._large if is_large else contextlib.nullcontext():
                taken = self._bounded(lambda: list(islice(chunks, count)), may_be_absent=True)
            yield from taken
            if len(taken) < count:
                return

    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        with self._large_writes if size > _LARGE_BYTES else contextlib.nullcontext():
            self._bounded(
                lambda: self._files.write(name, chunks, size), 1 + size // _BYTES_IN_A_TIMEOUT
            )

    def folders(self) -> list[str]:
        return self._bounded(self._files.folders)

    def delete(self, name: str) -> None:
        self._bounded(lambda: self._files.delete(name))

    def touch(self, name: str) -> None:
        self._bounded(lambda: self._files.touch(name), may_be_absent=True)

    def vouches_for(self, info: FileInfo, content: Iterable[bytes]) -> bool:
        return self._files.vouches_for(info, content)

    def is_shared(self, folder: str) -> bool:
        return self._bounded(lambda: self._files.is_shared(folder))

    def abandoned(self) -> dict[str, FileInfo]:
        return self._bounded(self._files.abandoned)

    def _connect(self, url: str) -> Storage:
        import fsspec  # a start with no such remote never imports it

        from graph_backend.cache.storage.url import S3Storage, UrlStorage

        protocol = url.partition(":")[0]
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            fix = "install ascend-graph[s3]" if protocol in ("s3", "s3a") else "check the URL"
            raise RemoteError(f"cannot use {self.location} ({self._cause(error)}); {fix}") from None
        if protocol in ("s3", "s3a"):
            return self._bounded(lambda: S3Storage(url, _FOLDER, self.threads))
        return self._bounded(lambda: UrlStorage(url, _FOLDER))

    def _bounded(self, call: Callable[[], T], times: int = 1, *, may_be_absent: bool = False) -> T:
        """Runs in a thread that can be left behind: clients retry for minutes, and mounts hang."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

        if not self._is_silent:  # once a request has had no answer, the others do not wait
            threading.Thread(target=run, daemon=True).start()
        try:
            return result.result(0 if self._is_silent else self._timeout * times)
        except DamagedError:
            raise
        except Exception as error:
            # Each is raised from None, since the client's own error may quote the credentials.
            if not result.done():
                self._is_silent = True
                raise self._failure(f"no answer in {self._timeout * times:g} s") from None
            if may_be_absent and isinstance(error, FileNotFoundError):
                raise FileNotFoundError from None
            raise self._failure(self._cause(error), error) from None

    def _failure(self, cause: str, error: Exception | None = None) -> RemoteError:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            where = self.location if self._folder else error.filename or self.location
            return RemoteError(f"cannot write to {where} ({cause}); make room there")
        if self._folder:
            fix = "check the folder and its rights"
            return RemoteError(f"cannot use {self.location} ({cause}); {fix}")
        if code := s3_answer(error).get("Code"):
            fix = _FIXES.get(code, "check the URL and the credentials")
            return RemoteError(f"{self.location} refuses the request ({cause}); {fix}")
        return RemoteError(f"cannot reach {self.location} ({cause}); {_CHECK_THE_URL}")

    def _cause(self, error: Exception) -> str:
        """Clients and servers quote any part of a URL, so with credentials no text is safe."""
        if code := (answer := s3_answer(error)).get("Code"):
            message = "" if self._has_credentials else answer.get("Message")
            return f"{code}: {message}" if message else code
        number = error.errno if isinstance(error, OSError) else None
        if isinstance(number, int) and number > 0 and (self._folder or self._has_credentials):
            return os.strerror(number)
        return type(error).__name__ if self._has_credentials else summary(error)
