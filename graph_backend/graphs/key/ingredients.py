"""Key ingredients that need no trace."""

import functools
import re
import sys
from collections.abc import Mapping

import torch

import graph_backend
from graph_backend.cache.document import FORMAT_VERSION
from graph_backend.cache.key import digest, digest_json
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.describe import Description

_INDEX = re.compile(r"\.\d+(?=\.|$)")
_SHOWN_LENGTH = 80


def toolchain() -> dict[str, str]:
    return {
        "format": str(FORMAT_VERSION),
        "python": f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}",
        "torch": str(torch.__version__),
        "ascend_graph": f"{graph_backend.__version__} {_own_source()}",
    }


def modes(device: str) -> dict[str, str]:
    """Process-wide switches that change what an operator computes."""
    return {
        "default_dtype": str(torch.get_default_dtype()),
        "autocast": autocast(device),
        "deterministic": str(torch.are_deterministic_algorithms_enabled()),
    }


def autocast(device: str) -> str:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return str(torch.get_autocast_dtype(device)) if is_on else "off"


def model(facts: Mapping[str, str]) -> dict[str, str]:
    """One digest of all facts, and the facts themselves for `explain`, repeated layers merged."""
    groups: dict[str, list[str]] = {}
    for path, fact in facts.items():
        name = path.partition(">")[0] + ">" if path[0] == "<" else _INDEX.sub(".*", path)
        groups.setdefault(name, []).append(fact)
    named = {name: _shown(values) for name, values in groups.items()}
    return named | {"structure": digest_json(facts)}


def extra(value: object) -> dict[str, str]:
    """A caller's own key. Unlike a model's, its tensors count by value."""
    description = Description()
    description.add("extra_key", value)
    facts = description.facts
    for path, tensor in description.tensors.items():
        facts[path] += repr(tensor.tolist())
    facts |= {"extra_key.<text>": str(value)} if hasattr(value, "__fspath__") else {}
    return {"extra_key": facts["extra_key"] if len(facts) == 1 else digest_json(facts)}


def _shown(values: list[str]) -> str:
    first = values[0]
    limit = 24 if first[:1] in "'\"" else _SHOWN_LENGTH  # a long string may be a secret
    if len(first) <= limit and values.count(first) == len(values):
        return first
    return digest(" ".join(values))


@functools.cache
def _own_source() -> str:
    """The version alone would miss edits between releases. Two folders shape no graph."""
    files = sorted(
        path for path in origin.PACKAGE.rglob("*") if path.suffix in (".py", ".cpp", ".h")
    )
    return digest(
        b"".join(
            path.read_bytes() for path in files if path.parent.name not in ("cli", "diagnosis")
        )
    )[:12]
