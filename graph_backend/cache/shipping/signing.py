"""One entry, KV plan or record of a direct start as it travels, and its signature."""

import hashlib
import hmac
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from graph_backend._errors import DamagedError, UntrustedError
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.document import Digest, Document
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout, checked
from graph_backend.cache.manifest import AnyManifest, Blob, decode_manifest

MAX_OBJECT_BYTES = 8 * 2**30
_RELATIVE = Layout(Path())  # files travel under the names that they have in a cache
Shipped = AnyManifest | KVPlan | DirectRecord
DECODERS: dict[str, Callable[[bytes], Shipped]] = {  # by folder
    "entries": decode_manifest,
    "plans": KVPlan.decode,
    "direct": DirectRecord.decode,
}


class SignedDocument(Document):
    """A document as it is stored. `sha256` covers its objects: xxh3 does not stop forgers."""

    document: str
    sha256: dict[Digest, str]
    signature: str | None

    @classmethod
    def of(
        cls, document: Document, objects: Mapping[str, Iterable[bytes]], key: bytes | None
    ) -> "SignedDocument":
        hashes = {name: _sha256(chunks) for name, chunks in objects.items()}
        signed = cls(document=document.encode().decode(), sha256=hashes, signature=None)
        return signed.model_copy(update={"signature": key and signed._signed(key)})

    def opened(self, name: str, key: bytes | None) -> Shipped:
        """Checks the signature, and that this is what belongs under `name`."""
        if key and not hmac.compare_digest(
            (self.signature or "").encode(), self._signed(key).encode()
        ):
            state = "was altered, or signed with another key" if self.signature else "is not signed"
            raise UntrustedError(f"it {state}; send it again with this GRAPH_CACHE_SIGNING_KEY")
        document = DECODERS[name.partition("/")[0]](self.document.encode())
        if name_of(document) != name:
            raise DamagedError("it belongs under another name")
        return document

    def checked(self, blob: Blob, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Passes an object on, and raises at its end if it is not the one that was signed."""
        name, hashed = f"its object {blob.digest}", hashlib.sha256()
        if blob.size > MAX_OBJECT_BYTES:
            raise DamagedError(f"{name} is over {MAX_OBJECT_BYTES >> 30} GiB")
        for chunk in checked(chunks, blob, name):
            hashed.update(chunk)
            yield chunk
        if hashed.hexdigest() != self.sha256.get(blob.digest):
            raise DamagedError(f"{name} does not match its checksum")

    def _signed(self, key: bytes) -> str:
        message = json.dumps([self.document, self.sha256], sort_keys=True, separators=(",", ":"))
        return hmac.new(key, message.encode(), "sha256").hexdigest()


def name_of(document: Shipped) -> str:
    if isinstance(document, KVPlan):
        return _RELATIVE.plan(document.scope, document.id).as_posix()
    if isinstance(document, DirectRecord):
        return _RELATIVE.record(document.key, document.id).as_posix()
    return _RELATIVE.manifest(document.key, document.id).as_posix()


def object_name(name: str) -> str:
    return _RELATIVE.blob(name).as_posix()


def _sha256(chunks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.hexdigest()
