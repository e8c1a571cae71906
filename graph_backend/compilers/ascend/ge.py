"""One whole GE graph for each piece, through torchair."""

import importlib
import operator
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend._log import warn_once
from graph_backend.compilers.ascend import vendor
from graph_backend.compilers.ascend.acl import AclGraphCompiler
from graph_backend.compilers.ascend.converters import NotConvertibleError, convertible
from graph_backend.compilers.ascend.expansion import Expanded, Fault
from graph_backend.compilers.ascend.loaded import LoadedGraph
from graph_backend.compilers.base import Files, Function, NewRefusalsError, Piece
from graph_backend.devices import npu, vendor_output

_RECOMPILED = (
    "GE did not take its stored results, and compiled again; "
    "report the output of `graph-cache doctor --self-test --json`"
)
_RESULT = "ge+"  # starts the names of GE's own files; `+` also stands for `/`
_FOLDER = "@ascend_graph_folder@"


def for_mode(name: str, options: Mapping[str, Any]) -> vendor.VendorCompiler:
    """Chooses by torchair's `mode`, since it builds ACL graphs too."""
    kind = AclGraphCompiler if options.get("mode") == "reduce-overhead" else GeCompiler
    return kind(name, options)


class GeCompiler(vendor.VendorCompiler):
    kind = "a GE graph"

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(name, options)
        self._refused: dict[tuple[Any, ...], str] = {}

    def refusal(self, node: fx.Node) -> str | None:
        return self._refused.get(_kind_of_call(node)) or super().refusal(node)

    def convert(self, piece: Piece) -> Files:
        try:
            return super().convert(piece)
        except NotConvertibleError as error:
            # Converters refuse by their arguments too, so only trying each call alone can tell.
            calls = (
                node for node in piece.graph.nodes if isinstance(node.target, private.OpOverload)
            )
            distinct = {_kind_of_call(node): node for node in calls}
            refused = {
                kind: why
                for kind, node in distinct.items()
                if (why := self._try_alone(node, piece))
            }
            if refused.keys() <= self._refused.keys():
                raise
            self._refused |= refused
            raise NewRefusalsError from error

    def _try_alone(self, node: fx.Node, whole: Piece) -> str | None:
        """Converts this one call, and returns why torchair refuses it, if it does."""
        parts = [user for user in node.users if user.target is operator.getitem]
        try:
            super().convert(Piece.cut_out([node, *parts])[0].with_sizes(whole.sizes))
        except NotConvertibleError as error:
            return error.cause
        return None

    def expand(self, piece: Piece, fault: Fault) -> Expanded:
        _require_own_device()
        return convertible(piece, fault)

    def generate(self, expanded: Expanded) -> Files:
        settings = vendor.package("torchair").CompilerConfig()
        settings.mode = "max-autotune"
        tuning = settings.experimental_config
        # With symbolic sizes, this pass can drop a transpose.
        optimizes_views = self.options.get("enable_view_optimize", True)
        tuning.enable_view_optimize = optimizes_views and not expanded.symbols.values
        tuning.frozen_parameter = self.freezes(expanded)
        tuning.tiling_schedule_optimize = True  # attention's lengths stay on the device
        tuning.pattern_fusion_pass = False  # done already
        try:
            return self.run_compiler(expanded, settings, {"ge.graph_compiler_cache_dir": _FOLDER})
        except Exception as error:
            failed = re.search(r"While executing %(\w+)", str(error))
            for node in expanded.module.graph.nodes:
                if failed and node.name == failed[1]:
                    raise NotConvertibleError(node, str(error).splitlines()[0]) from error
            raise

    def load(self, files: Files) -> Function:
        _require_own_device()
        return super().load(files)

    def wrap(self, names: dict[str, Any], files: Files) -> LoadedGraph:
        return _GeGraph(names, files)

    def files_after_run(self, function: Function) -> Files:
        assert isinstance(function, _GeGraph)
        return function.results()


class _GeGraph(LoadedGraph):
    """GE writes to its cache folder and indexes it by path, so each graph gets a private copy."""

    def __init__(self, names: dict[str, Any], files: Files) -> None:
        super().__init__(names)
        self._folder = Path(tempfile.mkdtemp(dir=vendor_output.workspace().path))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        for name, content in files.items():
            if name.startswith(_RESULT) and ".." not in (parts := name.split("+")[1:]):
                path = self._folder.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_relocated(path, content, _FOLDER, str(self._folder)))
        names["_update_ge_cache_dir"](str(self._folder))
        self._addresses: list[int] = []
        self._formats: list[int | None] = []

    def _run_first(self, inputs: Sequence[Any]) -> Sequence[Any]:
        stored = self._binaries()
        outputs = super()._run_first(inputs)
        if stored and self._binaries() != stored:
            warn_once(_RECOMPILED)
        return outputs

    def _check_inputs(self, inputs: Sequence[Any]) -> None:
        """GE reads each input in the format of the first run. A cast always moves a tensor."""
        inputs = [each for each in inputs if type(each) is not int]
        addresses = list(map(torch.Tensor.data_ptr, inputs))
        if not self._addresses:
            self._formats = list(map(npu.internal_format, inputs))
        elif addresses != self._addresses:
            for at, address in enumerate(addresses):
                if address != self._addresses[at] and (
                    npu.internal_format(inputs[at]) != self._formats[at]
                ):
                    raise InputError(
                        f"a tensor of shape {list(inputs[at].shape)} has been cast to another "
                        "format since its graph was loaded; cast it before the first call"
                    )
        self._addresses = addresses

    def _binaries(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in self._folder.rglob("*.om")}

    def results(self) -> Files:
        """Returns the files that GE has compiled into its folder."""
        return {
            _RESULT + "+".join(path.relative_to(self._folder).parts): _relocated(
                path, path.read_bytes(), str(self._folder), _FOLDER
            )
            for path in sorted(self._folder.rglob("*"))
            if path.is_file() and path.suffix != ".lock"
        }


def _require_own_device() -> None:
    vendor.package("torchair")
    first = importlib.import_module("torchair.core._backend")._get_device_id()
    wanted = npu.torch_npu().npu.current_device()
    if first != wanted:
        raise InputError(
            f"GE serves one device in a process, and has taken npu:{first}; "
            f"start another process for npu:{wanted}"
        )


def _kind_of_call(node: fx.Node) -> tuple[Any, ...]:
    """Returns a key that is equal for the same call in each layer, and at each batch size."""
    specs = (source.meta["spec"] for source in node.all_input_nodes)
    return node.target, node.meta.get("stack_trace"), *(spec and spec.dtype for spec in specs)


def _relocated(path: Path, content: bytes, old: str, new: str) -> bytes:
    return content.replace(old.encode(), new.encode()) if path.suffix == ".idx" else content
