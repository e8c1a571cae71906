"""A record as it lies in a bundle or a remote: wrapped in a document that can be signed."""

import hashlib
import hmac
import json
from collections.abc import Iterable, Iterator

from graph_backend._errors import DamagedError, UntrustedError
from graph_backend.cache.document import Digest, Document
from graph_backend.cache.record import Blob, ReadBlob

MAX_OBJECT_BYTES = 8 * 2**30


class SignedDocument(Document):
    """`sha256` covers the record's objects, since xxh3 does not stop a forger."""

    document: str
    sha256: dict[Digest, str]
    signature: str | None

    @classmethod
    def of(
        cls, document: bytes, blobs: Iterable[Blob], read: ReadBlob, key: bytes | None
    ) -> "SignedDocument":
        hashes = {blob.digest: _sha256(read(blob)) for blob in blobs}
        signed = cls(document=document.decode(), sha256=hashes, signature=None)
        return signed.model_copy(update={"signature": key and signed._signature(key)})

    def require_signature(self, key: bytes) -> None:
        if not hmac.compare_digest((self.signature or "").encode(), self._signature(key).encode()):
            state = "was altered, or signed with another key" if self.signature else "is not signed"
            raise UntrustedError(f"it {state}; send it again with this GRAPH_CACHE_SIGNING_KEY")

    def checked(self, blob: Blob, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Passes an object on, and raises at its end if it is not the one that was signed."""
        if blob.size > MAX_OBJECT_BYTES:
            raise DamagedError(f"{blob.name} is over {MAX_OBJECT_BYTES >> 30} GiB")
        hashed = hashlib.sha256()
        for chunk in chunks:
            hashed.update(chunk)
            yield chunk
        if hashed.hexdigest() != self.sha256.get(blob.digest):
            raise DamagedError(f"{blob.name} does not match its checksum")

    def _signature(self, key: bytes) -> str:
        message = json.dumps([self.document, self.sha256], sort_keys=True, separators=(",", ":"))
        return hmac.new(key, message.encode(), "sha256").hexdigest()


def _sha256(chunks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.hexdigest()
