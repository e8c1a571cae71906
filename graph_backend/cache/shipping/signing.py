"""One entry or KV plan as it travels, and its signature."""

import hashlib
import hmac
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from graph_backend._errors import DamagedError, UntrustedError
from graph_backend.cache.document import Digest, Document
from graph_backend.cache.key import digest
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout
from graph_backend.cache.manifest import Blob, Entry, Manifest

MAX_OBJECT_BYTES = 8 * 2**30
_RELATIVE = Layout(Path())  # files travel under the names that they have in a cache


class SignedDocument(Document):
    """A document as it is stored. `sha256` covers its objects: xxh3 does not stop forgers."""

    document: str
    sha256: dict[Digest, str]
    signature: str | None

    @classmethod
    def of(
        cls, document: Document, objects: Mapping[str, bytes], key: bytes | None
    ) -> "SignedDocument":
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in objects.items()}
        signed = cls(document=document.encode().decode(), sha256=hashes, signature=None)
        return signed.model_copy(update={"signature": key and signed._signed(key)})

    def opened(self, name: str, key: bytes | None) -> Manifest | KVPlan:
        """Checks the signature, and that this is what belongs under `name`."""
        if key and not hmac.compare_digest(
            (self.signature or "").encode(), self._signed(key).encode()
        ):
            state = "was altered, or signed with another key" if self.signature else "is not signed"
            raise UntrustedError(f"it {state}; send it again with this GRAPH_CACHE_SIGNING_KEY")
        kind = Manifest if name.startswith("entries/") else KVPlan
        document = kind.decode(self.document.encode())
        if name_of(document) != name:
            raise DamagedError("it belongs under another name")
        return document

    def entry(self, manifest: Manifest, read: Callable[[Blob], bytes]) -> Entry:
        contents = {}
        for name, blob in manifest.blobs.items():
            if blob.size > MAX_OBJECT_BYTES:
                raise DamagedError(f"its object {name} is over {MAX_OBJECT_BYTES >> 30} GiB")
            content = contents[name] = read(blob)
            is_whole = (len(content), digest(content)) == (blob.size, name)
            if not is_whole or hashlib.sha256(content).hexdigest() != self.sha256.get(name):
                raise DamagedError(f"its object {name} does not match its checksum")
        return Entry(manifest, contents)

    def _signed(self, key: bytes) -> str:
        message = json.dumps([self.document, self.sha256], sort_keys=True, separators=(",", ":"))
        return hmac.new(key, message.encode(), "sha256").hexdigest()


def name_of(document: Manifest | KVPlan) -> str:
    if isinstance(document, Manifest):
        return _RELATIVE.manifest(document.key, document.id).as_posix()
    return _RELATIVE.plan(document.scope, document.id).as_posix()


def object_name(name: str) -> str:
    return _RELATIVE.blob(name).as_posix()
