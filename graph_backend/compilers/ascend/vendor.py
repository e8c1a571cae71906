"""What the vendor's two compilers have in common."""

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

from graph_backend._errors import CompileError, InputError, summary
from graph_backend._log import warn_once
from graph_backend.compilers.ascend import host, layouts, streams
from graph_backend.compilers.ascend.expansion import Expanded, Fault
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
    """torchair or npugraph_ex. Both ship inside torch-npu."""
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
    """The artifact is the Python source that the vendor generates, which defines `kernel`."""

    whole_graph = True
    kind: str  # of graph, for messages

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
        prober = self.prober()
        expanded = self.expand(piece, prober.fault)
        if not prober.try_new_cases():
            expanded = self.expand(piece, prober.fault)
        files = self.generate(expanded)
        return {**files, **expanded.symbols.files()}  # converters may have added conditions

    def prober(self) -> Prober:
        return Prober(self.kind, lambda p: self.load(self.generate(self.expand(p, lambda _: None))))

    @abstractmethod
    def expand(self, piece: Piece, fault: Fault) -> Expanded: ...

    @abstractmethod
    def generate(self, expanded: Expanded) -> Files: ...

    @abstractmethod
    def kernel(self, names: dict[str, Any], files: Files) -> Function:
        """From the names that the stored source has defined."""

    def freezes(self, expanded: Expanded) -> bool:
        # The layers of a dynamic graph share their pieces, each with its own weights.
        return self.options.get("enable_frozen_parameter", False) and not expanded.symbols.values

    def source(self, expanded: Expanded, settings: Any, extra: Mapping[str, str]) -> str:
        for index in expanded.fixed_inputs:
            expanded.inputs[index]._torchair_is_parameter = True
        mode = next(value.fake_mode for value in expanded.inputs) if expanded.inputs else None
        compile_graph = package(self.name).get_compiler(settings)
        with vendor_output.diverted(), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "When enable frozen_parameter"
            )  # we check at each call
            with torch.no_grad(), mode or torch.no_grad():
                compiled = compile_graph(expanded.module, expanded.inputs)
            source: str = compiled.get_code(dict(extra))
        facts = {
            "NOTES": expanded.notes,
            "FIXED_INPUTS": expanded.fixed_inputs,
            "IS_FROZEN": self.freezes(expanded),
            "LENGTH_INPUTS": expanded.length_inputs,
            "LAYOUTS": expanded.layouts,
        }
        return "".join(f"{name} = {value!r}\n" for name, value in facts.items()) + source

    def load(self, files: Files) -> Function:
        package(self.name)
        given = {"__name__": "ascend_graph_piece", "serialized_graph": files.get("graph.pb")}
        with vendor_output.diverted():
            names = execute(files["kernel.py"], self.name, given)
        for note in names["NOTES"]:
            warn_once(note)
        own = self.kernel(names, files)
        kernel = _quiet_at_first(own)
        if names["IS_FROZEN"]:
            kernel = _at_first_addresses(kernel, names["FIXED_INPUTS"])
        if not self.options.get("captured_by_engine"):
            kernel = streams.serialized(kernel)
        kernel = layouts.adapted(kernel, **names["LAYOUTS"])
        if names["LENGTH_INPUTS"]:
            kernel = _with_lengths(kernel, names["LENGTH_INPUTS"])
        kernel.__wrapped__ = own  # type: ignore[attr-defined]
        return kernel


def _is_dynamic(node: fx.Node) -> bool:
    specs = (each.meta["spec"] for each in node.all_input_nodes)
    return any(is_symbolic(size) for spec in specs if spec for size in spec.shape)


def without_device_index(source: str) -> bytes:
    """Stored code runs on the current device, whichever it was built on."""
    return re.sub(r"(?<=type='npu'), index=\d+|(?<='npu):\d+(?=')", "", source).encode()


def _quiet_at_first(kernel: Function) -> Function:
    """The vendor compiles or captures a graph in its first run."""
    has_run = False

    def run(*inputs: Any) -> Sequence[Any]:
        nonlocal has_run
        if has_run:
            return kernel(*inputs)
        with vendor_output.diverted():
            outputs = kernel(*inputs)
        has_run = True
        return outputs

    return run


def _with_lengths(kernel: Function, places: Sequence[int]) -> Function:
    """The vendor updates attention with numbers. They are read before any move to the device."""

    def run(*inputs: torch.Tensor) -> Sequence[Any]:
        return kernel(*inputs, *(length for at in places for length in inputs[at].tolist()))

    return run


def _at_first_addresses(kernel: Function, fixed: Sequence[int]) -> Function:
    """A frozen graph would go on reading a replaced weight's old memory."""
    first: list[int] = []

    def run(*inputs: Any) -> Sequence[Any]:
        addresses = [inputs[index].data_ptr() for index in fixed]
        first[:] = first or addresses
        if addresses != first:
            raise InputError("a weight has moved; update it in place, or unset frozen parameters")
        return kernel(*inputs)

    return run
