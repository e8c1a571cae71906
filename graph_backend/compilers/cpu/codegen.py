"""Takes Inductor's output apart into C++ kernels and a wrapper that needs only torch."""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from graph_backend import _torch_private as private
from graph_backend._errors import CompileError, TraceError
from graph_backend.compilers.base import Files, Piece
from graph_backend.compilers.cpu.pieces import WRAPPER
from graph_backend.compilers.sizes import Symbols
from graph_backend.compilers.source import function_name, literal

_SETTINGS = {
    # The form of the output, whatever the user's own Inductor settings are.
    "cpp_wrapper": False,
    "cpu_backend": "cpp",
    "freezing": False,
    "graph_partition": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "size_asserts": True,
    "alignment_asserts": False,
    "benchmark_harness": False,
    "cpp.enable_kernel_profile": False,
    # No caches, worker processes or trial builds of its own.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,
    # Its patterns take seconds to set up, and reorder arithmetic.
    "pattern_matcher": False,
    # Round half-precision values wherever eager does. In torch 2.10 this breaks vectorised code.
    "emulate_precision_casts": torch.__version__ >= "2.13",
}
# Threads are counted when a kernel runs, since an entry may be served on another machine.
_THREADED = {"cpp.threads": 8, "cpp.dynamic_threads": True}
# An example is small, and says nothing of the calls to come.
_ANY_SIZE = _THREADED | {"cpp.min_chunk_size": 1}
_SERIAL = {"cpp.threads": 1, "cpp.dynamic_threads": False}
_SERIAL_ELEMENTS = 2**16  # under this, waking threads costs more than they save
_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_LIBRARY = f"""{_PREFIX}
#include <string>

// An exception must not cross into ctypes, so each kernel returns its message instead.
template <typename Body> static const char* guarded(Body body) {{
  static thread_local std::string message;
  try {{ body(); return nullptr; }}
  catch (const c10::Error& error) {{ message = error.what_without_backtrace(); }}
  catch (const std::exception& error) {{ message = error.what(); }}
  return message.c_str();
}}
"""


@dataclass(frozen=True)
class Generated:
    wrapper: str
    kernels: dict[str, str]
    conditions: Files

    @property
    def files(self) -> dict[str, bytes]:
        return {WRAPPER: self.wrapper.encode(), **self.conditions}


def generate(piece: Piece) -> Generated:
    threading = _ANY_SIZE if piece.sizes else _THREADED if _is_large(piece) else _SERIAL
    try:
        source, constants, symbols = _run_inductor(piece, threading, size_oblivious=True)
    except Exception as error:
        # torch 2.10 takes a slice that it may not ask about for one that depends on data.
        if "unbacked_bindings" not in str(error):
            raise
        source, constants, symbols = _run_inductor(piece, threading, size_oblivious=False)
    if not source:
        return Generated(piece.source, {}, {})
    kernels: dict[str, str] = {}
    statements = _needed_by_call(ast.parse(source))
    lines = [f"{name} = {literal(tensor)}" for name, tensor in constants.items()]
    for statement in statements:
        if definition := _kernel_definition(statement):
            variable, argument_types, code = definition
            name = f"kernel_{xxhash.xxh3_64_hexdigest(code.encode())}"
            kernels[name] = _exported(name, argument_types, code)
            lines.append(f"{variable} = kernel({name!r})")
        else:
            lines.append(ast.unparse(statement))
    lines.append("def forward(*inputs):\n    return call(list(inputs))\n")
    body = "\n".join(lines)
    externs = sorted(set(re.findall(r"\bextern_kernels\.(\w+)", body)))
    header = ["import torch", *map(_extern_definition, externs)]
    if re.search(r"\b(inductor_ops|torch\.ops\.inductor|torch\.ops\.prims)\.", body):
        header.append("import torch._inductor.inductor_prims")
    wrapper = "\n".join([*header, body.replace("extern_kernels.", "extern_")])
    return Generated(wrapper, kernels, symbols.files())


def library_source(kernels: Mapping[str, str]) -> str:
    return _LIBRARY + "".join(kernels.values())


def _run_inductor(
    piece: Piece, threading: Mapping[str, Any], *, size_oblivious: bool
) -> tuple[str, dict[str, torch.Tensor], Symbols]:
    tracer = private.FakeTracer()
    with tracer.active():
        symbols = Symbols(tracer, piece.sizes)
        inputs = symbols.fake_inputs(piece.inputs)
    settings = {**_SETTINGS, **threading}
    given = piece.module(), inputs, tracer.mode, settings
    return *private.inductor_source(*given, size_oblivious=size_oblivious), symbols


def _is_large(piece: Piece) -> bool:
    """Whether a generated kernel would go over much data. Matmuls and lookups are not such."""
    aten = torch.ops.aten
    cheap = (aten.mm.default, aten.addmm.default, aten.embedding.default)
    return any(
        (spec := value.meta["spec"]) and math.prod(spec.shape) > _SERIAL_ELEMENTS
        for node in piece.graph.nodes
        if isinstance(node.target, private.OpOverload)
        and not (node.target in cheap or node.target.is_view)
        and node.target is not aten._unsafe_view.default
        for value in (node, *node.all_input_nodes)
    )


def _needed_by_call(module: ast.Module) -> list[ast.stmt]:
    """Returns the top-level statements that `call` depends on. Others import all of Inductor."""
    wanted, kept = {"call"}, []
    for statement in reversed(module.body):
        if _defined_names(statement) & wanted:
            kept.append(statement)
            if not _kernel_definition(statement):
                wanted |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                wanted.discard("extern_kernels")
    return kept[::-1]


def _defined_names(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            return {alias.asname or alias.name.partition(".")[0] for alias in names}
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            # Constants are declared as None, and filled in from outside.
            return set() if isinstance(value, ast.Constant) and value.value is None else {name}
    return set()


def _kernel_definition(statement: ast.stmt) -> tuple[str, list[str], str] | None:
    match statement:
        case ast.Assign(
            targets=[ast.Name(id=variable)],
            value=ast.Call(func=ast.Attribute(attr="cpp_pybinding"), args=[types, code]),
        ):
            return variable, ast.literal_eval(types), ast.literal_eval(code)
    return None


def _exported(name: str, argument_types: list[str], code: str) -> str:
    """Wraps a kernel in a C function of this name, which takes one array of pointers and sizes."""
    code, found = re.subn(r'extern "C"\s+void\s+kernel\(', "static void run(", code)
    if found != 1 or not all(kind.endswith(("*", " int64_t")) for kind in argument_types):
        raise CompileError(
            f"torch {torch.__version__} wrote a kernel of a form that we do not know; "
            "use a supported torch, or the compiler 'fx'"
        )
    if "TORCH_CHECK" in code:
        # An index error thrown inside a parallel region would end the process.
        code = re.sub(r"#pragma omp (parallel|for|single).*", "", code)
    arguments = ", ".join(f"({kind})p[{index}]" for index, kind in enumerate(argument_types))
    return (
        f"namespace in_{name} {{{code.replace(_PREFIX, '')}}}\n"
        f'extern "C" const char* {name}(void** p) '
        f"{{ return guarded([=] {{ in_{name}::run({arguments}); }}); }}\n"
    )


def _extern_definition(name: str) -> str:
    function: Any = private.inductor_extern_kernel(name)
    try:
        return f"extern_{name} = {function_name(function)}"
    except TraceError:
        return f"from {function.__module__} import {function.__name__} as extern_{name}"
