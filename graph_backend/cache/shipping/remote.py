"""Storage at an fsspec URL. Every wait for it is bounded."""

import concurrent.futures
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from graph_backend._errors import DamagedError, RemoteError, summary

T = TypeVar("T")
_FOLDER = "ascend-graph"  # so that a cache root at the same URL is never mistaken for a remote
_CHUNK = 4 * 2**20


class Remote:
    def __init__(self, url: str, timeout: float) -> None:
        import fsspec

        self.url = re.sub(r"//[^/]*@|\?.*", lambda found: "//" * (found[0][0] == "/"), url)
        self._timeout = timeout
        try:
            fsspec.get_filesystem_class(fsspec.core.split_protocol(url)[0] or "file")
        except (ImportError, ValueError) as error:
            fix = "install ascend-graph[s3]" if url.startswith("s3") else "check the URL"
            raise RemoteError(f"cannot use {self.url} ({summary(error)}); {fix}") from error
        self._files, root = self._bounded(lambda: fsspec.core.url_to_fs(url))
        self._root = f"{root.rstrip('/')}/{_FOLDER}"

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
        return {path.rpartition(start)[2]: int(info["size"]) for path, info in found.items()}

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

        self._bounded(put, times=1 + size // _CHUNK)

    def _refuse_if_s3(self) -> None:
        """There, the only folder that can be missing is the bucket, which is not ours to make."""
        if "s3" in self._files.protocol:
            raise OSError("no such bucket") from None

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
            cause = summary(error) if result.done() else f"no answer in {self._timeout * times:g} s"
            raise RemoteError(
                f"cannot reach {self.url} ({cause}); check the URL, the network and the credentials"
            ) from error
