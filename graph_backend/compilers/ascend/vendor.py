"""What the vendor's two compilers have in common."""

import functools
import importlib
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graph_backend._errors import CompileError, InputError, summary
from graph_backend._log import warn_once
from graph_backend.compilers.ascend.expansion import Expanded
from graph_backend.compilers.base import Compiler, Files, Function, Piece
from graph_backend.compilers.source import execute
from graph_backend.devices import npu as ascend
from graph_backend.kernels.library import KERNELS, absence
from graph_backend.settings import from_variable


@functools.cache
def package(name: str) -> Any:
    """torchair or npugraph_ex. Both ship inside torch-npu."""
    version = ascend.torch_npu().__version__
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        module = importlib.import_module(name)
        module.get_compiler  # noqa: B018 - torch-npu's proxy imports the package at first use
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

    def identity(self) -> dict[str, str]:
        npu = ascend.torch_npu().npu
        usable = KERNELS.values() if from_variable("use_vendor_kernels") else ()
        return {
            **ascend.identity(),  # pieces are found by this alone
            **{f"option.{name}": str(value) for name, value in self.options.items()},
            "vendor_kernels": " ".join(sorted(k.name for k in usable if not absence(k))),
            "hf32": f"matmul {npu.matmul.allow_hf32}, conv {npu.conv.allow_hf32}",
        }

    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        files = [self.convert(piece) for piece in pieces]
        return lambda: files

    def convert(self, piece: Piece) -> Files:
        raise NotImplementedError

    def generate(
        self, piece: Piece, expanded: Expanded, settings: Any, extra: Mapping[str, str]
    ) -> Files:
        for index in piece.fixed_inputs:
            expanded.inputs[index]._torchair_is_parameter = True
        mode = next(value.fake_mode for value in expanded.inputs) if expanded.inputs else None
        with torch.no_grad(), mode or torch.no_grad():
            compiled = package(self.name).get_compiler(settings)(expanded.module, expanded.inputs)
        source = compiled.get_code(dict(extra))
        facts = {
            "NOTES": expanded.notes,
            "FIXED_INPUTS": sorted(piece.fixed_inputs),
            "LENGTH_INPUTS": expanded.length_inputs,
        }
        header = "".join(f"{name} = {value!r}\n" for name, value in facts.items())
        return {"kernel.py": (header + source).encode()}

    def execute(self, files: Files, **given: Any) -> dict[str, Any]:
        package(self.name)
        names = execute(files["kernel.py"], self.name, {"__name__": "ascend_graph_piece", **given})
        for note in names["NOTES"]:
            warn_once(note)
        if self.options.get("enable_frozen_parameter"):
            names["kernel"] = _at_first_addresses(names["kernel"], names["FIXED_INPUTS"])
        return names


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
