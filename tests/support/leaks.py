"""Looking for planted secrets in all that a start has stored, shipped and printed."""

import zipfile

from support import caches
from support.processes import cli

MARK = "Zq7x"  # each planted secret has it, in upper or lower case
PIN = 739154


def leaks(contents):
    """The names of those that hold a secret, each with the text around it."""
    found = {}
    for name, content in contents.items():
        text = name.encode() + (content.encode() if isinstance(content, str) else content)
        for mark in (
            MARK.lower().encode(),
            MARK.encode().hex().encode(),
            b" %d" % PIN,
            b'"%d' % PIN,
        ):
            if (at := text.lower().find(mark)) >= 0:
                found[name] = text[max(at - 80, 0) : at + 40]
    return found


def stored_and_shipped(cache, folder):
    """Every file of the cache, of a bundle and of a remote, and what the commands show."""
    cli("export", folder / "bundle.zip").ok()
    cli("push", (folder / "remote").as_uri()).ok()
    with zipfile.ZipFile(folder / "bundle.zip") as bundle:
        found = {f"bundle/{name}": bundle.read(name) for name in bundle.namelist()}
    found |= caches.files(cache) | caches.files(folder, "remote")
    assert all(any(f"{top}entries/" in name for name in found) for top in ("bundle/", "graph/"))
    return found
