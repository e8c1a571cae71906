"""One whole GE graph for each piece, through torchair."""

import ast
import functools
import importlib
import inspect
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import kernels
from graph_backend._errors import CompileError
from graph_backend.compilers.ascend import vendor
from graph_backend.compilers.ascend.acl import AclGraphCompiler
from graph_backend.compilers.ascend.decompositions import DECOMPOSITIONS
from graph_backend.compilers.ascend.expansion import Expanded, expand
from graph_backend.compilers.base import Files, Function, Piece
from graph_backend.kernels.kv_write import on_npu as kv_write_on_npu
from graph_backend.kernels.paged_attention import on_npu as attention_on_npu

_RESULT = "ge+"  # starts the names of GE's own files; `+` also stands for `/`
_FOLDER = "@ascend_graph_folder@"


def for_mode(name: str, options: Mapping[str, Any]) -> vendor.VendorCompiler:
    """torchair builds ACL graphs too."""
    kind = AclGraphCompiler if options.get("mode") == "reduce-overhead" else GeCompiler
    return kind(name, options)


class GeCompiler(vendor.VendorCompiler):
    def convert(self, piece: Piece) -> Files:
        settings = vendor.package("torchair").CompilerConfig()
        settings.mode = "max-autotune"
        tuning = settings.experimental_config
        tuning.enable_view_optimize = self.options.get("enable_view_optimize", True)
        tuning.frozen_parameter = self.options.get("enable_frozen_parameter", False)
        tuning.tiling_schedule_optimize = True  # attention's lengths stay on the device
        tuning.pattern_fusion_pass = False  # done already
        expanded = _convertible(piece)
        try:
            files = self.generate(
                piece, expanded, settings, {"ge.graph_compiler_cache_dir": _FOLDER}
            )
        except Exception as error:
            failed = re.search(r"While executing %(\w+)", str(error))
            for node in expanded.module.graph.nodes if failed else ():
                if failed and node.name == failed[1]:
                    raise _refusal(node, str(error).splitlines()[0]) from error
            raise
        return _with_graph_apart(files)

    def load(self, files: Files) -> Function:
        return _GeGraph(self.execute(files, serialized_graph=files.get("graph.pb")), files)

    def files_after_run(self, function: Function) -> Files:
        assert isinstance(function, _GeGraph)
        return function.results()


class _GeGraph:
    """GE writes to its cache folder and indexes it by path, so each graph gets a private copy."""

    def __init__(self, names: dict[str, Any], files: Files) -> None:
        self._kernel: Function = names["kernel"]
        self._folder = Path(tempfile.mkdtemp(prefix="ascend-graph-")).resolve()
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        for name, content in files.items():
            if name.startswith(_RESULT) and ".." not in (parts := name.split("+")[1:]):
                path = self._folder.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_relocated(path, content, _FOLDER, str(self._folder)))
        names["_update_ge_cache_dir"](str(self._folder))

    def __call__(self, *inputs: torch.Tensor) -> Sequence[Any]:
        return self._kernel(*inputs)

    def results(self) -> Files:
        return {
            _RESULT + "+".join(path.relative_to(self._folder).parts): _relocated(
                path, path.read_bytes(), str(self._folder), _FOLDER
            )
            for path in sorted(self._folder.rglob("*"))
            if path.is_file() and path.suffix != ".lock"
        }


def _with_graph_apart(files: Files) -> Files:
    """The graph is a literal of megabytes in the source, which would be slow to parse."""
    source = files["kernel.py"].decode()
    if not (found := re.search(r"(?m)^serialized_graph = (b['\"].*)\n", source)):
        return files
    rest = source[: found.start()] + source[found.end() :]
    return {"kernel.py": rest.encode(), "graph.pb": ast.literal_eval(found[1])}


def _relocated(path: Path, content: bytes, old: str, new: str) -> bytes:
    return content.replace(old.encode(), new.encode()) if path.suffix == ".idx" else content


def _attention(*arguments: Any, **keywords: Any) -> torch.Tensor:
    # This form takes the lengths as a tensor, so growing sequences do not recompile the graph.
    attend = vendor.package("torchair").ops.npu_fused_infer_attention_score
    return attention_on_npu(*arguments, **keywords, attend=attend, lengths=arguments[4].long())


def _scatter(cache: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor) -> None:
    # torchair turns this pair back into one write in place.
    cache.copy_(torch.ops.npu.npu_scatter_nd_update(cache, indices, rows))


def _convertible(piece: Piece) -> Expanded:
    importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom")
    importlib.import_module("torchair.ops._npu_fused_infer_attention_score")
    versions: dict[Any, Callable[..., Any]] = {
        kernels.paged_attention: _attention,
        kernels.paged_kv_write: functools.partial(kv_write_on_npu, scatter=_scatter),
    }
    table = dict(_decompositions())
    while True:
        expanded = expand(piece, versions, decompositions=table)
        lacking = [node for node in expanded.module.graph.nodes if _lacks_converter(node.target)]
        if not lacking:
            return expanded
        for node in {node.target: node for node in reversed(lacking)}.values():
            if node.target in table or not (more := private.other_decomposition(node.target)):
                raise _refusal(node, "it has no GE converter")
            table[node.target] = more


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    known = private.core_decompositions() | DECOMPOSITIONS
    return {operator: rule for operator, rule in known.items() if _lacks_converter(operator)}


def _lacks_converter(target: Any) -> bool:
    """Other libraries' operators are left to torchair, which can derive a converter from CANN."""
    if not isinstance(target, private.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    converter = getattr(target, "_ge_converter", None)
    # Most that are registered only raise.
    return converter is None or inspect.unwrap(converter).__code__.co_names in (
        ("NotImplementedError",),
        ("RuntimeError",),
    )


def _refusal(node: fx.Node, cause: str) -> CompileError:
    return CompileError(
        f"torchair cannot convert {node.target} at {node.meta.get('stack_trace') or 'the model'} "
        f"({cause}); write it with other operators, or use the compiler 'npugraph_ex'"
    )
