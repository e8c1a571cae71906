"""The remote as a start sees it: asked on a miss, and dropped with a warning when it fails."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from graph_backend._errors import RemoteError
from graph_backend._log import warn_once
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import ReadBlob
from graph_backend.cache.manifest import Entry, FolderManifest, Manifest
from graph_backend.cache.shipping import transfer
from graph_backend.cache.shipping.remote import Remote
from graph_backend.cache.shipping.signing import Shipped, SignedDocument

_TIMEOUT_SECONDS = 10
_unreachable: set[str] = set()  # for the whole process, or each capture would wait again


class Fallback:
    def __init__(self, url: str, timeout: float | None, key: bytes | None) -> None:
        self._url, self._key = url, key
        self._timeout = _TIMEOUT_SECONDS if timeout is None else timeout
        self._remote: Remote | None = None

    def plans(self, scope: str) -> list[KVPlan]:
        return [
            found for _, found in self._documents(f"plans/{scope}") if isinstance(found, KVPlan)
        ]

    def entry(self, key: str, is_wanted: Callable[[Manifest], bool]) -> Entry | None:
        for signed, found in self._documents(f"entries/{key}"):
            if self._remote and isinstance(found, Manifest) and is_wanted(found):
                with self.tolerating(found.id):
                    read = partial(transfer.fetch, self._remote, signed)
                    return Entry(found, {n: b"".join(read(b)) for n, b in found.blobs.items()})
        return None

    def folders(self, key: str) -> list[tuple[FolderManifest, ReadBlob]]:
        """Read their files under `tolerating`."""
        return [
            (found, partial(transfer.fetch, self._remote, signed))
            for signed, found in self._documents(f"entries/{key}")
            if self._remote and isinstance(found, FolderManifest)
        ]

    def records(self, key: str) -> list[tuple[DirectRecord, ReadBlob]]:
        return [
            (found, partial(transfer.fetch, self._remote, signed))
            for signed, found in self._documents(f"direct/{key}")
            if self._remote and isinstance(found, DirectRecord)
        ]

    def _documents(self, folder: str) -> Iterator[tuple[SignedDocument, Shipped]]:
        names: list[str] = []
        if self._url not in _unreachable:
            with self.tolerating(folder):
                if self._remote is None:
                    remote = Remote(self._url, self._timeout)
                    remote.check_as_source(is_signed=bool(self._key))
                    self._remote = remote
                names = transfer.document_names(self._remote, folder)
        for name in names:
            if self._remote and self._url not in _unreachable:
                with self.tolerating(name):
                    yield transfer.unpack(self._remote, name, self._key)

    @contextlib.contextmanager
    def tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RemoteError, OSError) as error:
            _unreachable.add(self._url)
            warn_once(f"going on without the remote cache: {error}")
        except transfer.FAULTS as error:
            warn_once(f"refusing {name} from the remote cache: {error}")
