"""What the vendor's two compilers have in common."""

import ast
import functools
import importlib
import re
import signal
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend._errors import CompileError, summary
from graph_backend._log import warn_once
from graph_backend.compilers.ascend import expansion, host
from graph_backend.compilers.ascend.expansion import Expanded, Fault
from graph_backend.compilers.ascend.loaded import LoadedGraph
from graph_backend.compilers.ascend.passes.fusion import remove_complex_numbers
from graph_backend.compilers.ascend.probing import Prober
from graph_backend.compilers.base import Compiler, Files, Function, Piece
from graph_backend.compilers.sizes import is_symbolic
from graph_backend.compilers.source import execute
from graph_backend.devices import npu as ascend
from graph_backend.devices import vendor_output
from graph_backend.kernels import attention
from graph_backend.kernels.library import KERNELS, absence
from graph_backend.settings import from_variable


@functools.cache
def package(name: str) -> Any:
    """Imports torchair or npugraph_ex. Both ship inside torch-npu."""
    version = ascend.torch_npu().__version__
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with vendor_output.diverted():
            module = importlib.import_module(name)
            # torch-npu's proxy imports it when asked for its spec, which Python 3.10 has not done.
            module.__spec__, module.get_compiler  # noqa: B018
    except Exception as error:
        raise CompileError(
            f"cannot import {name} from torch-npu {version} ({summary(error)}); "
            "it needs torch-npu 2.10 or later, and protobuf"
        ) from error
    finally:
        # The vendor's handlers ignore the signal after the first, so a server could not be stopped.
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
    return module


class VendorCompiler(Compiler):
    """Stores the Python source that the vendor generates, which defines `kernel`."""

    whole_graph = True
    kind: str  # what messages call its graphs

    def identity(self) -> dict[str, str]:
        npu = ascend.torch_npu().npu
        usable = KERNELS.values() if from_variable("use_vendor_kernels") else ()
        return {
            **ascend.identity(),  # pieces are found by this alone
            **{f"option.{name}": str(value) for name, value in self.options.items()},
            "vendor_kernels": " ".join(sorted(k.name for k in usable if not absence(k))),
            "hf32": f"matmul {npu.matmul.allow_hf32}, conv {npu.conv.allow_hf32}",
        }

    def binds_weights(self) -> bool:
        return bool(self.options.get("enable_frozen_parameter"))

    def rewrite(self, graph: fx.Graph) -> None:
        host.hoist_host_work(graph)
        remove_complex_numbers(graph)

    def refusal(self, node: fx.Node) -> str | None:
        kernel = KERNELS.get(node.target)
        if kernel and kernel.npu and not kernel.npu.in_graphs:
            return ""
        if node.target is attention and node.meta["spec"] and _is_dynamic(node):
            return ""  # torch-npu chooses its kernel by plain numbers, which would fix the sizes
        return host.why_on_host(node)

    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        files = [self.convert(piece) for piece in pieces]
        return lambda: files

    def convert(self, piece: Piece) -> Files:
        """Builds a piece's files. If a fused operator fails its probe, its reference is used."""
        prober = self.prober()
        expanded = self.expand(piece, prober.fault)
        if not prober.try_new_cases():
            expanded = self.expand(piece, prober.fault)
        files = self.generate(expanded)
        return {**files, **expanded.symbols.files()}  # converters may have added conditions

    def prober(self) -> Prober:
        return Prober(self.kind, lambda p: self.load(self.generate(self.expand(p, lambda _: None))))

    def expand(self, piece: Piece, fault: Fault) -> Expanded:
        return expansion.expand(piece, fault)

    @abstractmethod
    def generate(self, expanded: Expanded) -> Files:
        """Chooses the vendor's settings, and passes them to `run_compiler`."""

    @abstractmethod
    def wrap(self, names: dict[str, Any], files: Files) -> LoadedGraph:
        """Makes a callable graph of the names that `kernel.py` has defined."""

    def freezes(self, expanded: Expanded) -> bool:
        # The layers of a dynamic graph share their pieces, each with its own weights.
        return self.options.get("enable_frozen_parameter", False) and not expanded.symbols.values

    def run_compiler(self, expanded: Expanded, settings: Any, extra: Mapping[str, str]) -> Files:
        """Compiles with these settings, and puts what `LoadedGraph` needs before the source."""
        for index in expanded.fixed_inputs:
            expanded.inputs[index]._torchair_is_parameter = True
        mode = next(value.fake_mode for value in expanded.inputs) if expanded.inputs else None
        compile_graph = package(self.name).get_compiler(settings)
        with vendor_output.diverted(), warnings.catch_warnings():
            # It warns that weights must not move, which `LoadedGraph` checks at each call.
            warnings.filterwarnings("ignore", "When enable frozen_parameter")
            with torch.no_grad(), mode or torch.no_grad():
                compiled = compile_graph(expanded.module, expanded.inputs)
            source: str = compiled.get_code(dict(extra))
        facts = {
            "NOTES": expanded.notes,
            "FIXED_INPUTS": expanded.fixed_inputs,
            "IS_FROZEN": self.freezes(expanded),
            "LENGTH_INPUTS": expanded.length_inputs,
            "LAYOUTS": expanded.layouts._asdict(),
        }
        header = "".join(f"{name} = {value!r}\n" for name, value in facts.items())
        files = {}
        # GE's graph is a literal of megabytes in the source, which would be slow to parse.
        if found := re.search(r"(?m)^serialized_graph = (b['\"].*)\n", source):
            source = source[: found.start()] + source[found.end() :]
            files["graph.pb"] = ast.literal_eval(found[1])
        # Stored code runs on the current device, whichever it was built on.
        source = re.sub(r"(?<=type='npu'), index=\d+|(?<='npu):\d+(?=')", "", header + source)
        return {"kernel.py": source.encode(), **files}

    def load(self, files: Files) -> Function:
        package(self.name)
        given = {"__name__": "ascend_graph_piece", "serialized_graph": files.get("graph.pb")}
        with vendor_output.diverted():
            names = execute(files["kernel.py"], self.name, given)
        for note in names["NOTES"]:
            warn_once(note)
        return self.wrap(names, files)


def _is_dynamic(node: fx.Node) -> bool:
    specs = (each.meta["spec"] for each in node.all_input_nodes)
    return any(is_symbolic(size) for spec in specs if spec for size in spec.shape)
