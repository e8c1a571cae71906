"""Files at an fsspec URL. `remote.py` bounds the waits for them."""

import contextlib
import functools
import hashlib
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fsspec

from graph_backend._errors import s3_answer, writing_to
from graph_backend.cache import layout
from graph_backend.cache.storage.base import CHUNK_BYTES, FileInfo, Storage

_REQUEST_BYTES = 4 * CHUNK_BYTES
_S3_PART = 50 * 2**20  # s3fs sends a large file in parts of this size


class UrlStorage(Storage):
    def __init__(self, url: str, folder: str, **options: Any) -> None:
        self._files, root = fsspec.core.url_to_fs(url, **options)
        self._root = f"{root.rstrip('/')}/{folder}"

    def walk(self, folder: str, levels: tuple[str, ...]) -> Iterator[tuple[str, FileInfo]]:
        for path, info in self._find(f"{self._root}/{folder}"):
            if layout.fits(below := "/".join(path.split("/")[-len(levels) :]), levels) and (
                path.endswith(f"/{folder}/{below}")
            ):
                yield f"{folder}/{below}", info

    def read(self, name: str, limit: int) -> Iterator[bytes]:
        for start in range(0, limit, _REQUEST_BYTES):
            end = min(start + _REQUEST_BYTES, limit)
            yield (chunk := self._range(f"{self._root}/{name}", start, end))
            if len(chunk) < end - start:
                return

    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        path = f"{self._root}/{name}"
        self._make_folder(path.rpartition("/")[0])
        if size <= _REQUEST_BYTES:
            self._files.pipe_file(path, b"".join(chunks))
            return
        # A client can send a file's parts again, and side by side, which it cannot for a stream.
        with tempfile.NamedTemporaryFile() as file:
            with writing_to(tempfile.gettempdir()):
                file.writelines(chunks)
                file.flush()
            self._files.put_file(file.name, path)

    def folders(self) -> list[str]:
        self._files.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            paths = self._files.ls(self._root, detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    def delete(self, name: str) -> None:
        # One request each: S3's request for many needs a checksum, which Huawei's OBS refuses.
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")

    def touch(self, name: str) -> None:
        """An object store has no other way than to write the file again."""
        path = f"{self._root}/{name}"
        self._files.pipe_file(path, self._files.cat_file(path))

    def _find(self, folder: str) -> Iterator[tuple[str, FileInfo]]:
        self._files.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if not (found := self._files.find(folder, detail=True)):
                self._files.ls(folder)  # raises what `find` passes over, such as a lack of rights
            for path, info in found.items():
                yield path, FileInfo(int(info["size"] or 0), _modified(info))

    def _range(self, path: str, start: int, end: int) -> bytes:
        return bytes(self._files.cat_file(path, start=start, end=end))

    def _make_folder(self, path: str) -> None:
        self._files.makedirs(path, exist_ok=True)


class S3Storage(UrlStorage):
    """The endpoint, the addressing style and the checksums are the client's own settings."""

    def __init__(self, url: str, folder: str, connections: int) -> None:
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        super().__init__(url, folder, config_kwargs={"max_pool_connections": connections, **given})

    def vouches_for(self, info: FileInfo, content: Iterable[bytes]) -> bool:
        """S3 lists a file's MD5 as its ETag, or the MD5 of its parts' MD5s."""
        md5 = functools.partial(hashlib.md5, usedforsecurity=False)
        parts, size, is_in_parts = [md5()], 0, "-" in info.etag
        for chunk in content:  # their size divides that of a part
            if is_in_parts and size >= _S3_PART * len(parts):
                parts.append(md5())
            parts[-1].update(chunk)
            size += len(chunk)
        of_parts = f"{md5(b''.join(part.digest() for part in parts)).hexdigest()}-{len(parts)}"
        return info.etag == (of_parts if is_in_parts else parts[0].hexdigest())

    def _find(self, folder: str) -> Iterator[tuple[str, FileInfo]]:
        """s3fs's own `find` takes quadratic time in the folders, and hides the server's errors."""
        bucket, _, prefix = folder.partition("/")
        request = {"Bucket": bucket, "Prefix": f"{prefix}/", **self._files.req_kw}
        while True:
            page = self._files.call_s3("list_objects_v2", **request)
            for each in page.get("Contents", ()):
                etag = each.get("ETag", "").strip('"')
                yield each["Key"], FileInfo(each["Size"], each["LastModified"].timestamp(), etag)
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _range(self, path: str, start: int, end: int) -> bytes:
        try:
            return super()._range(path, start, end)
        except OSError as error:
            if s3_answer(error).get("Code") != "InvalidRange":  # the file ends before `start`
                raise
            return b""

    def _make_folder(self, path: str) -> None:
        """The only folder that can be missing is the bucket, which is not ours to make."""


def _modified(info: Mapping[str, Any]) -> float:
    """A file whose time is not listed counts as new, so that no `prune` takes it for old."""
    when = info.get("mtime") or info.get("last_modified") or info.get("created")
    if isinstance(when, int | float):
        return when
    return float(when.timestamp()) if when and hasattr(when, "timestamp") else time.time()
