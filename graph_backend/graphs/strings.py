"""Strings that a model returns or hands to an operator.

One that may be a secret is stored as its hash, and each start finds it again in its own model.
"""

import ast
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from graph_backend import _torch_private as private
from graph_backend._errors import DamagedError
from graph_backend._log import warn_once
from graph_backend.cache import harmless
from graph_backend.cache.kinds.graph import GraphFiles
from graph_backend.compilers.source import CONSTANT_WRITERS
from graph_backend.graphs.key import bytecode
from graph_backend.graphs.lookup import Lookup
from graph_backend.kernels.library import NAMESPACE

# Arguments that an operator takes from a fixed set, or that name a layer or a process group.
_NAMESPACES = ("aten", "prims", "npu", "vllm", "_c10d_functional", NAMESPACE)
_ENUMERATED = re.compile(
    r"(\w+_)?(mode|layout|side|type)|layout_\w+|reduc(e|e_op|tion)|activation|algorithm|approximate"
    r"|norm|ord|p|interpolation|driver|UPLO|padding|equation|indexing|api_name|post_sample|comm_alg"
    r"|hcom|group(_tp|_ep|_name)?|layer_name"
)
_FAILED_ASSERTION = "an assertion in the model has failed; run it eagerly to see its message"
_USE = re.compile(r"\bstrings(\[|\.get\()'(hash:[0-9a-f]{32})'")


@dataclass(frozen=True)
class _Hashed:
    """Takes the place of a string in a stored program."""

    hash: str
    is_message: bool  # an assertion's message is not worth a trace

    def source(self) -> str:
        if self.is_message:
            return f"strings.get({self.hash!r}, {_FAILED_ASSERTION!r})"
        return f"strings[{self.hash!r}]"


CONSTANT_WRITERS[_Hashed] = _Hashed.source


def may_be_secret(node: fx.Node) -> set[str]:
    """Returns the strings among a node's arguments that must not be stored."""
    found = {each for each in _strings_in((node.args, node.kwargs)) if not harmless.is_choice(each)}
    if found and getattr(node.target, "namespace", None) in _NAMESPACES:
        for name, value in private.named_arguments(node).items():
            if _ENUMERATED.fullmatch(name):
                found.difference_update(_strings_in(value))
    return found


def conceal(program: fx.Graph) -> None:
    """Puts hashes in place of those strings. No piece has any, since their calls stay outside."""
    for node in program.nodes:
        if secrets := may_be_secret(node):
            _conceal(node, secrets)


def of_entry(entry: GraphFiles, lookup: Lookup) -> dict[str, str]:
    """Returns the strings that an entry's program needs, by their hashes."""
    uses = _USE.findall(entry.program)
    if not uses:
        return {}
    wanted = {hashed for _, hashed in uses}
    needed = {hashed for how, hashed in uses if how == "["}
    size = entry.record.batch_size
    found = {}
    for string in _known_without_a_trace(lookup, size):
        if (hashed := harmless.hashed(string)) in wanted:
            found[hashed] = string
            if len(found) == len(wanted):
                return found
    if needed - found.keys():
        warn_once(
            f"{lookup.spec.label} is traced at each start, since its graph holds a string that it "
            "computes, and such a string is not stored; keep it in an attribute to spare that"
        )
        found |= of_trace(lookup.traces.for_size(size).module.graph)
    if needed - found.keys() and size == 1:  # one row's entry may come from a trace of its own
        found |= of_trace(lookup.traces.at(1).module.graph)
    if needed - found.keys():
        raise DamagedError("the model no longer makes a string that its graph holds")
    return found


def of_trace(graph: fx.Graph) -> dict[str, str]:
    return {harmless.hashed(each): each for node in graph.nodes for each in may_be_secret(node)}


def _conceal(node: fx.Node, secrets: set[str]) -> None:
    is_message = str(node.target).startswith("aten._assert")

    def replace(value: Any) -> Any:
        is_secret = type(value) is str and value in secrets
        return _Hashed(harmless.hashed(value), is_message) if is_secret else value

    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), replace)


def _known_without_a_trace(lookup: Lookup, size: int) -> Iterator[str]:
    """Yields the strings in the model's attributes, globals, code and arguments."""
    for description in lookup.snapshot.descriptions():
        for fact in description.facts.values():
            if fact.startswith(("'", '"')):
                with contextlib.suppress(ValueError, SyntaxError):
                    yield ast.literal_eval(fact)
        for deferred in description.deferred.values():
            if deferred.kind == "function":
                for code in bytecode.with_nested(deferred.owner.__code__):
                    yield from _strings_in(code.co_consts)
    yield from _strings_in(lookup.spec.example_of(size).leaves)


def _strings_in(value: Any) -> list[str]:
    leaves: list[object] = []
    fx.node.map_aggregate(value, leaves.append)
    return [leaf for leaf in leaves if type(leaf) is str]
