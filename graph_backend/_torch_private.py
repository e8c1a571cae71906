"""Every private torch name that we use, so that a torch upgrade has one file to check.

The tracer's and the compiler's modules take seconds to import, so each function imports its own.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "pytree"]

OpOverload = torch._ops.OpOverload
OPERATOR_TYPES = (
    OpOverload,
    torch._ops.OpOverloadPacket,
    torch._ops.HigherOrderOperator,
    CustomOpDef,
)
autocast_is_on = torch._C._is_any_autocast_enabled
enter_autocast = torch.amp.autocast_mode._enter_autocast
without_autocast = torch._C._DisableAutocast
without_function_modes = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowAutograd
set_grad_enabled = torch._C._set_grad_enabled
# What Inductor's wrappers use. They go around the dispatcher.
_guards: Any = torch._C._dynamo.guards
assert_size_stride = _guards.assert_size_stride
empty_on_cpu = _guards._empty_strided_cpu
reinterpret = _guards._reinterpret_tensor
# A number that changes with each write to a dict, unless the dict was empty.
dict_version = _guards.dict_version

MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# Each holds the keys of the hooks that are called in another way.
MODULE_HOOK_OPTIONS = (
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    "_forward_hooks_always_called",
)
# Listed, so that whatever a later torch adds to a module is described.
MODULE_INTERNALS = frozenset(
    (
        *(*MODULE_MEMBERS, *MODULE_HOOKS, *MODULE_HOOK_OPTIONS, "_non_persistent_buffers_set"),
        *("_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook"),
        *("_state_dict_hooks", "_state_dict_pre_hooks"),
        *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    )
)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


def global_module_hooks() -> list[dict[int, Any]]:
    module = torch.nn.modules.module
    return [module._global_forward_pre_hooks, module._global_forward_hooks]


def compiled_original(function: Any) -> Any:
    """Returns what `torch.compile` or `torch.compiler.disable` has wrapped, or None."""
    return vars(function).get("_torchdynamo_orig_callable")


def branch_condition(frame: FrameType) -> Any:
    """Returns the comparison of symbolic sizes that this frame turns into a bool, if any."""
    is_branch = frame.f_code is torch.SymBool.__bool__.__code__
    return frame.f_locals["self"].node.expr if is_branch else None


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_operator_overrides(tensor: torch.Tensor) -> bool:
    """This holds for fake tensors, and for subclasses such as quantised or sharded weights."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def was_never_written(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or tensor._version == 0


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Such a tensor has no memory at all."""
    return tensor._is_zerotensor()


def is_faking_tensors() -> bool:
    """Tells whether this thread is inside a trace."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def default_device() -> str:
    """`torch.get_default_device` takes long enough to show in a short call."""
    if torch._C._len_torch_function_stack():
        return str(torch.get_default_device())
    return str(torch._C._get_default_device())


def transform_in_effect() -> str | None:
    """Names what must see each operator that runs, and would not see those of native code."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    if torch._C._len_torch_function_stack():
        # A default device is one too, and is in the key.
        kinds = (type(mode).__name__ for mode in torch.overrides._get_current_function_mode_stack())
        if any(kind != "DeviceContext" for kind in kinds):
            return "a TorchFunctionMode"
    return "torch.jit.trace" if torch._C._is_tracing() else None


def guard_in_dynamo(condition: str) -> None:
    """Makes Dynamo trace the frame that it is compiling again, once this Python is false."""
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import Guard, TracingContext

    def add(builder: Any, guard: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root([condition], [condition])

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(Guard(GlobalStateSource(), add))


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns one native call that tells if tensors still have these dtypes, shapes and strides."""
    check = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check  # type: ignore[no-any-return]


def written_arguments(node: fx.Node) -> list[fx.Node]:
    """Returns the nodes whose tensors this node changes in place."""
    written: list[fx.Node] = []
    if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
        for index, formal in enumerate(node.target._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                given = node.args[index] if index < len(node.args) else node.kwargs.get(formal.name)
                fx.map_arg(given, written.append)
    return written


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def storages_written_by(node: fx.Node) -> list[int]:
    return [storage for target in written_arguments(node) for storage in target.meta["storages"]]


def written_storages(graph: fx.Graph) -> set[int]:
    return {storage for node in graph.nodes for storage in storages_written_by(node)}


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Returns an operator call's arguments by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    return by_name(node.target, node.args, node.kwargs)


def by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {formal.name: formal.default_value for formal in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def dynamo_frame_name() -> str:
    """Names the class or function that Dynamo is compiling."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return "graph"  # the backend was called directly
    # A decorator's wrapper has the module among its `args`, or in its closure.
    for name in ("self", "fn", "args"):
        local = frame.f_locals.get(name)
        local = local[0] if isinstance(local, tuple) and local else local
        local = getattr(local, "__self__", local)
        if isinstance(local, torch.nn.Module):
            return type(local).__name__
    return str(frame.f_code.co_name)


def is_wrapped_number(placeholder: fx.Node) -> bool:
    argument = placeholder.meta.get("grapharg")
    return bool(getattr(argument, "pass_arg_as_tensor", False)) and not argument.is_tensor  # type: ignore[union-attr]


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Lets the body compute on real tensors in the middle of a trace."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with _disable_current_modes(), temporarily_clear_interpreter_stack(), without_function_modes():
        yield


def has_fixed_address(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(torch._decomp.core_aten_decompositions())


def other_decomposition(operator: Any) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(operator)


def is_surely_contiguous(tensor: torch.Tensor) -> bool:
    """Unlike `is_contiguous`, this puts no condition on symbolic sizes."""
    return bool(torch._prims_common.is_contiguous_or_false(tensor))


def is_dispatched(operator: Any) -> bool:
    """The overloads that only TorchScript has are not."""
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def has_kernel(operator: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


@functools.cache
def overridden_composites(key: str) -> list[Any]:
    """Returns ATen's composite operators that have a kernel of their own for this dispatch key."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    operators = []
    for full_name in set(registered(key)) & set(registered("CompositeImplicitAutograd")):
        if full_name.startswith("aten::"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            operators.append(getattr(getattr(torch.ops.aten, name), overload or "default"))
    return operators


def size_source(expression: Any) -> str:
    """Writes a symbolic size or condition as Python, or raises NotImplementedError."""
    from torch.utils._sympy.printers import PythonPrinter

    source: str = PythonPrinter().doprint(expression)
    known = {"math", "max", "min", "abs", "float", "round", *map(str, expression.free_symbols)}
    if not all(n in known or hasattr(math, n) for n in compile(source, "", "eval").co_names):
        raise NotImplementedError(source)
    return source


def compute_size(expression: Any, values: Mapping[Any, Any]) -> Any:
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, dict(values), expression)


def _as_compiling() -> contextlib.AbstractContextManager[Any]:
    """Makes `torch.compiler.is_compiling()` true. torch 2.10 has only a flag for that."""
    from unittest.mock import patch

    session = getattr(torch.compiler, "_compile_session_context", None)
    return session() if session else patch.object(torch.compiler, "_is_compiling_flag", True)


def without_tensor_meta() -> contextlib.AbstractContextManager[Any]:
    """Each node's `tensor_meta` would take a tenth of a trace, and its `val` tells the same."""
    from unittest.mock import patch

    from torch.fx.experimental import proxy_tensor

    return patch.object(proxy_tensor, "_extract_tensor_metadata", lambda value: None)


class FakeTracer:
    """Records the ATen operators that a function runs on tensors without data."""

    def __init__(self) -> None:
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        shapes = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.mode: Any = FakeTensorMode(shape_env=shapes)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        from torch._dispatch.python import enable_python_dispatcher
        from torch._dynamo.convert_frame import compile_lock
        from torch.fx.experimental import _config

        # Size-oblivious tracing makes a model's own `if batch == 1` a recorded condition.
        with (
            compile_lock,  # a trace patches torch for the whole process, as Dynamo does
            _as_compiling(),
            _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            torch.inference_mode(False),
            torch.no_grad(),
            enable_python_dispatcher(),
            fx.traceback.preserve_node_meta(),
            self.mode,
        ):
            yield

    def correct_results(self, correct: Callable[[Any, Any, Any], Any]) -> None:
        """Replaces each operator's fake result by `correct(operator, arguments, result)`."""
        dispatch, depth = self.mode.dispatch, 0

        def corrected(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal depth
            depth += 1
            try:
                result = dispatch(func, types, args, kwargs)
                if depth > 1:  # a part of another operator
                    return result
                with self.mode:
                    return correct(func, args, result)
            finally:
                depth -= 1

        self.mode.dispatch = corrected

    def symbol(self, hint: int, name: str = "batch", *, is_length: bool = True) -> torch.SymInt:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        shapes, source = self.mode.shape_env, ConstantSource(name)
        how = {"positive": is_length or None, "do_not_specialize_zero_one": True}
        symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC, **how)
        size: torch.SymInt = shapes.create_symintnode(symbol, hint=hint, source=source)
        if is_length:
            torch._check(size >= 1)
        return size

    def conditions(self) -> list[Any]:
        """Returns what the traced code assumed of the symbols, as sympy expressions."""
        return [guard.expr for guard in self.mode.shape_env.guards]

    def record(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        return make_fx(lambda *given: function(*given), decompositions)(*inputs)

    def add_input(self, like: torch.Tensor) -> tuple[torch.Tensor, fx.Node]:
        """Gives the graph that is being recorded one more input."""
        from torch.fx.experimental import proxy_tensor

        mode: Any = proxy_tensor.get_proxy_mode()
        with proxy_tensor.disable_proxy_modes_tracing(), self.mode:
            fake = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=like.device
            )
        name = f"weight_{len(mode.tracer.graph.nodes)}"
        proxy = mode.tracer.create_proxy("placeholder", name, (), {})
        proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=mode.tracer)
        return fake, proxy.node


class _Generated(BaseException):
    """Stops Inductor once it has written its code. Not an Exception, which Inductor would wrap."""


def inductor_source(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: Any,
    settings: Mapping[str, Any],
    *,
    size_oblivious: bool,
) -> tuple[str, dict[str, torch.Tensor]]:
    """Returns Inductor's Python wrapper with its C++ kernels inline, and its constants."""
    from unittest.mock import patch

    from torch._dynamo.convert_frame import compile_lock
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch.fx.experimental import _config as shapes_config

    def stop(source: str) -> None:
        raise _Generated(source, dict(V.graph.constants))

    try:
        with (
            compile_lock,
            config.patch(dict(settings)),
            autograd_config.patch(enable_autograd_cache=False),
            shapes_config.patch(backed_size_oblivious=size_oblivious),  # type: ignore[attr-defined]
            tracing(TracingContext(mode)),
            # It sets up patterns even where the settings rule out their use.
            patch.object(joint_graph, "lazy_init", lambda *device: None),
            patch.object(GraphLowering, "save_output_code", stop),
            torch.inference_mode(False),
            torch.no_grad(),
            without_autocast(),
        ):
            compile_fx(module, list(inputs))
    except _Generated as generated:
        return generated.args[0], generated.args[1]
    # Inductor returns early from a graph that its passes have left with nothing to compute.
    return "", {}


def inductor_extern_kernel(name: str) -> Any:
    from torch._inductor.select_algorithm import extern_kernels

    return getattr(extern_kernels, name)


def inductor_vector_flags() -> list[str]:
    """Returns the compiler flags for the vector instructions that Inductor writes code for."""
    from torch._inductor import config
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    with config.patch({"cpp.vec_isa_ok": True}):
        isa = pick_vec_isa()
        return [*(f"-D{macro}" for macro in isa.build_macro()), *isa.build_arch_flags().split()]
