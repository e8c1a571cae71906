"""All that is known of format versions 1 to 6, whose documents each had a shape of their own.

They become records as they are read. The files stay as they were written, so their signatures
hold, and the release that wrote them can still use them.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from graph_backend._errors import DamagedError
from graph_backend.cache import document, harmless
from graph_backend.cache.key import DIGEST_PATTERN, digest_json

Fields = dict[str, Any]
_FIRST_WITH_RECORDS = 7
_ENDS_IN_DIGEST = re.compile(f"{DIGEST_PATTERN}$")


def upgraded(name: str, data: bytes, version: int) -> bytes:
    """Returns a document's JSON with the fields that it has as a record."""
    if version >= _FIRST_WITH_RECORDS:
        return data
    try:
        old = json.loads(data)
        kind, changed = _UPGRADES[name.partition("/")[0]](old, name)
    except KeyError as error:
        raise document.misplaced(data) from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError("its fields are not valid") from error
    head = {"format_version": version, "checksum": "", "kind": kind}
    return json.dumps(head | old | changed | head, separators=(",", ":")).encode()


def _entry(old: Fields, name: str) -> tuple[str, Fields]:
    subkind = old.get("kind", "graph")  # before version 3, every entry was a graph
    uses = {"kv_plan": old["kv_plan"]} if old["kv_plan"] else {}
    if subkind not in ("graph", "dynamic_graph", "prefill_graph"):
        plans = [*uses.values(), *old["earlier_kv_plans"]]
        uses = {f"kv_plan_{number}": plan for number, plan in enumerate(plans)}
        return "folder", {"subkind": subkind, "uses": uses}
    files = {"program.py": old["program"]}
    for number, piece in enumerate(old["pieces"]):
        uses[f"piece_{number}"] = piece["key"]
        files |= {f"piece_{number}/{file}": blob for file, blob in piece["files"].items()}
    return "graph", {"subkind": subkind, "files": files, "uses": uses}


def _direct_start(old: Fields, name: str) -> tuple[str, Fields]:
    uses = {"kv_plan": old["kv_plan"]}
    return "direct_start", {"needs": old["entries"], "uses": uses, "why_not": old.get("obstacle")}


def _kv_plan(old: Fields, name: str) -> tuple[str, Fields]:
    size = int(old["num_blocks"]) * int(old["block_bytes"])
    return "kv_plan", {"key": old["scope"], "id": digest_json([old["scope"], size])}


def _usage(old: Fields, name: str) -> tuple[str, Fields]:
    key = name.removeprefix("usage/").removesuffix(".json")
    return "usage", {"key": key, "id": key}


_UPGRADES = {
    "entries": _entry,
    "direct": _direct_start,
    "plans": _kv_plan,
    "pieces": lambda old, name: ("piece", {"id": old["key"]}),
    "usage": _usage,
}


def has_clear_text(ingredients: Mapping[str, str]) -> bool:
    """Whether these were stored before secrets were hashed, which version 6 began midway."""
    return harmless.values(ingredients) != ingredients


def comparable(old: Mapping[str, str], new: Mapping[str, str]) -> Mapping[str, str]:
    """Returns stored ingredients such that only what has changed differs, and no secret shows."""
    if not has_clear_text({name: value for name, value in old.items() if value != new.get(name)}):
        return old
    parts = {part for name in new for part in name.split(".")}
    found = {}
    for name, value in old.items():
        if name not in new and name.startswith(("model.", "vllm.")):  # it may name a dict's key
            name = ".".join(p if p in parts else harmless.key(p) for p in name.split("."))
        # The digest of a long setting of vLLM's cannot be compared with its hash.
        is_digest = name.startswith(("vllm.", "env.")) and _ENDS_IN_DIGEST.match(value)
        is_same = name in new and (is_digest or new[name] == harmless.value(value, name))
        found[name] = new[name] if is_same else value
    return found
