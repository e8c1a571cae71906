"""Recording a forward pass once, for every batch size that takes the same path through it."""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from graph_backend import _requirements, devices
from graph_backend import _torch_private as private
from graph_backend._counters import count
from graph_backend._errors import GraphError, TraceError, is_out_of_resources, summary
from graph_backend._log import warn_once
from graph_backend._torch_private import pytree
from graph_backend.compilers.source import literal
from graph_backend.devices.npu_strides import with_device_strides
from graph_backend.graphs import locking
from graph_backend.graphs.build.effects import Effects, rebinds
from graph_backend.graphs.build.fake_inputs import FakeInputs
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.reads import ReadTracer, model_line
from graph_backend.graphs.key.record import ReadRecord
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.modes import Modes
from graph_backend.graphs.shapes import predicate
from graph_backend.graphs.spec import DYNAMIC, Call, GraphSpec, is_plain
from graph_backend.kernels.attention import in_place_of_sdpa


@dataclass(frozen=True)
class Trace:
    """A forward pass as a graph, with all that the graph itself does not tell.

    `inputs` are its placeholders: one for each path in `weights`, and then one for each argument.
    """

    module: fx.GraphModule
    inputs: list[fx.Node]
    weights: list[str]
    output_tree: Any
    batch_size: int
    symbol: Any  # None if the graph is for `batch_size` alone
    conditions: list[Any]  # what the graph assumes of the batch size
    branches: list[Any]  # what the model's own Python asked of it
    reads: dict[str, str]
    needs_trace: list[str]  # see `ReadRecord` for this and the next
    unchecked: list[str]
    written_attributes: list[str]
    written_in_place: list[str]  # these could not be put back
    reads_strides: bool
    enters_autocast: bool
    # Only a dynamic trace has the rest.
    sizes: dict[Any, int]  # each symbol that was left open, with its value in the example
    named: dict[Any, Any]  # from the tracer's symbols to those
    holds_if: list[str]  # its conditions, as Python

    def holds_for(self, batch_size: int) -> bool:
        if self.symbol is None or batch_size == DYNAMIC:
            return batch_size == self.batch_size
        return all(condition.subs(self.symbol, batch_size) for condition in self.conditions)

    def branches_alike_for(self, batch_size: int) -> bool:
        return all(
            branch.subs(self.symbol, batch_size) == branch.subs(self.symbol, self.batch_size)
            for branch in self.branches
        )


class Traces:
    """A model's traces, each made when it is first needed."""

    def __init__(self, spec: GraphSpec, snapshot: ModelSnapshot, device: str) -> None:
        self.label, self.opaque_namespace = spec.label, spec.opaque_namespace
        self._spec, self._snapshot, self._device = spec, snapshot, device
        self._by_size: dict[int, Trace] = {}

    def for_size(self, batch_size: int) -> Trace:
        """Reuses another size's trace, if that takes the same path through the model."""
        shared = (known for known in self._by_size.values() if known.holds_for(batch_size))
        return next(shared, None) or self.at(batch_size)

    def at(self, batch_size: int) -> Trace:
        """Returns the trace that was made at this very size."""
        if batch_size in self._by_size:
            return self._by_size[batch_size]
        if not self._by_size:
            self._spec.validate()
        trace = self.again(batch_size)
        if self._spec.validate_trace:
            self._spec.validate_trace(trace)
        elif trace.written_attributes:  # of an engine's model, which nothing else reads
            warn_once(
                f"{self.label} sets {', '.join(trace.written_attributes[:5])} in its forward "
                "pass; graphs do not repeat that"
            )
        if trace.needs_trace and not any(known.needs_trace for known in self._by_size.values()):
            warn_once(
                f"{self.label} is traced at each start, since the cache key cannot hold all that "
                f"it depends on: {trace.needs_trace[0]}. It is still compiled only once"
            )
        self._by_size[batch_size] = trace
        return trace

    def again(self, batch_size: int) -> Trace:
        """Makes a new trace, with symbolic sizes if the model takes them, and does not keep it."""
        count("traces")
        given = self._spec, self._snapshot, self._device, batch_size
        dynamic = self._spec.dynamic_of(batch_size)
        if dynamic or (self._spec.axes and batch_size > 1):
            modes = Modes.current(self._device)
            try:
                trace = _trace(*given, symbolic=True)
                # It does not hold for its own example if some size in it is 0, or a squeezed 1.
                if not dynamic or predicate(dynamic.shapes.symbols, trace.holds_if)(*dynamic.sizes):
                    return trace
            except TraceError as error:
                # Some code, more so in older torch, takes only a plain number as a size. Our own
                # refusals stand: a second trace might not see an effect that the first has had.
                if error.__cause__ is None or Modes.current(self._device) != modes:
                    raise
        return _trace(*given, symbolic=False)

    def reads(self) -> dict[str, str]:
        return {
            name: value for each in self._by_size.values() for name, value in each.reads.items()
        }


@_requirements.naming_the_tested_version()
@locking.changing_models()
def _trace(
    spec: GraphSpec, snapshot: ModelSnapshot, device: str, batch_size: int, *, symbolic: bool
) -> Trace:
    example = spec.example_of(batch_size)
    tracer, record, effects = private.FakeTracer(), ReadRecord(snapshot), Effects(device)
    python = ReadTracer(record)
    weights = _WeightsAsInputs(tracer, snapshot, python, effects)
    output_trees: list[Any] = []
    before = snapshot.again().facts

    def forward(*given: Any) -> list[Any]:
        call = inputs.call(given)
        args, kwargs = call.arguments()
        modes = Modes.current(device)
        with weights, python.active():
            result = spec.model(*args, **kwargs)
        if python.seeded_at:
            raise _lost_effect(spec.label, f"sets torch's random state at {python.seeded_at}")
        if Modes.current(device) != modes:
            raise _lost_effect(spec.label, "changes one of torch's process-wide settings")
        if not call.is_same_as(Call.of(args, kwargs)):
            raise _lost_effect(spec.label, "changes a list or dict that it is given")
        leaves, tree = pytree.tree_flatten(result)
        output_trees.append(tree)
        return [_storable(weights.replace(leaf)) for leaf in leaves]

    try:
        with (
            spec.context(batch_size),
            devices.fork_rng(example.tensors),
            snapshot.preserved() as written,
            tracer.active(),
            private.without_tensor_meta(),
        ):
            inputs = FakeInputs(tracer, spec, batch_size, example, symbolic=symbolic)
            if device == "npu":
                module = _record_for_npu(tracer, forward, inputs.values)
            else:
                module = tracer.record(forward, inputs.values)
    except GraphError:
        raise
    except Exception as error:
        if is_out_of_resources(error):
            raise
        raise TraceError(_failure_message(spec.label, error, snapshot)) from error
    finally:
        record.clear_filled_caches()

    values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    devices.require_one(devices.accelerators(tensors), spec.label)
    arguments = module.graph.find_nodes(op="placeholder")[: len(example.tensors)]
    used = {path: node for path, node in weights.nodes.items() if node.users}
    for node, tensor in zip(arguments, example.tensors, strict=True):
        node.meta["fixed"] = private.has_fixed_address(tensor)
        node.meta["format"] = devices.format_note(tensor)
    for path, node in used.items():
        node.meta["fixed"] = True
        node.meta["format"] = devices.format_note(snapshot.tensors[path])
    # As the next start will find them: the trace came upon some values in the middle of a change.
    after = snapshot.again()
    changed = [path for path, fact in before.items() if after.facts.get(path) != fact]
    changed = [*written.in_place, *weights.rebound, *changed]
    for sentence in effects.unrecorded_code(module.graph):
        record.cannot_check(sentence)
    changes = (f"its forward pass changes {path} in place" for path in changed)
    return Trace(
        module=module,
        inputs=[*used.values(), *arguments],
        weights=list(used),
        output_tree=output_trees[0],
        batch_size=batch_size,
        symbol=inputs.batch_symbol,
        conditions=tracer.conditions(),
        branches=python.branches,
        reads={name: after.reading(name).value for name in record.reads},
        needs_trace=[*spec.unseen, *record.needs_trace, *changes],
        unchecked=record.unchecked,
        written_attributes=written.undone,
        written_in_place=changed,
        reads_strides=effects.reads_strides(writes_arguments=_writes_to(arguments, module.graph)),
        enters_autocast=effects.enters_autocast,
        sizes=inputs.sizes,
        named=inputs.symbols.by_traced,
        holds_if=inputs.conditions(module.graph, python.branches),
    )


def _record_for_npu(
    tracer: private.FakeTracer, function: Callable[..., Any], inputs: Sequence[Any]
) -> fx.GraphModule:
    """torch-npu has its own versions of some composite operators. This traces torch's, as on a CPU,
    so that padding and fusion know the parts and the batch size stays free."""
    overridden = private.overridden_composites("PrivateUse1")
    decompositions = {operator: operator.decompose for operator in overridden}
    decompositions[torch.ops.aten.scaled_dot_product_attention.default] = in_place_of_sdpa
    tracer.correct_results(with_device_strides)
    # torch-npu's versions are autograd kernels, which would run before the tracer is asked.
    with private.below_autograd():
        return tracer.record(function, inputs, decompositions)


def _lost_effect(label: str, effect: str) -> TraceError:
    return TraceError(
        f"cannot trace {label}: it {effect}, which a graph would not repeat; "
        "do that before the call"
    )


def _writes_to(arguments: Sequence[fx.Node], graph: fx.Graph) -> bool:
    def storages(nodes: Iterable[fx.Node]) -> set[int]:
        values = (node.meta.get("val") for node in nodes)
        return {private.storage_id(v) for v in values if isinstance(v, torch.Tensor)}

    written = (target for node in graph.nodes for target in private.written_arguments(node))
    return not storages(arguments).isdisjoint(storages(written))


def _storable(result: Any) -> Any:
    if not isinstance(result, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        try:
            literal(result)
        except TraceError:
            kind = type(result).__name__
            fix = "return its tensors in its place"
            fix = "pass use_cache=False, or set it in the config" if "Cache" in kind else fix
            raise TraceError(
                f"the model returns a {kind}, which cannot be stored in a graph; {fix}"
            ) from None
    return result


class _WeightsAsInputs(TorchFunctionMode):
    """Turns each real tensor that the model uses into an input of the graph, never a constant."""

    def __init__(
        self,
        tracer: private.FakeTracer,
        snapshot: ModelSnapshot,
        python: ReadTracer,
        effects: Effects,
    ) -> None:
        self.nodes: dict[str, fx.Node] = {}
        self.rebound: list[str] = []  # the tensors that were given other memory or another shape
        self._tracer, self._snapshot = tracer, snapshot
        self._python, self._effects = python, effects
        self._fakes: dict[int, torch.Tensor] = {}
        self._paths: dict[int, str] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with self._python.paused():
            fx.traceback.set_stack_trace([model_line(sys._getframe(1))])
            self._effects.note(func)
            if isinstance(func, private.OPERATOR_TYPES) and str(func).startswith("quantized."):
                raise NotImplementedError(f"{func} takes packed weights")
            if args and _is_real(args[0]) and rebinds(func):
                self.rebound.append(self._path(args[0]))
            keywords = {name: self.replace(value) for name, value in (kwargs or {}).items()}
            return func(*map(self.replace, args), **keywords)

    def replace(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.replace, value))
        if not _is_real(value):
            return value
        if id(value) not in self._fakes:
            path = self._path(value)
            self._fakes[id(value)], self.nodes[path] = self._tracer.add_input(value)
        return self._fakes[id(value)]

    def _path(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._paths:  # a global, found since the last look
            self._paths = {
                id(held): path for path, held in reversed(self._snapshot.tensors.items())
            }
        path = self._paths.get(id(tensor))
        if path is None and self._python.record.has_gaps:
            path = self._snapshot.adopt(tensor)
        if path is None:
            raise TraceError(
                f"{model_line(sys._getframe())} uses a tensor that the model does not hold; "
                "register it as a buffer, or pass it as an argument"
            )
        if not is_plain(tensor):
            raise TraceError(f"{path} is not a plain dense tensor; convert it, or run eagerly")
        return path


def _is_real(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not hasattr(value, "fake_mode")


def _failure_message(label: str, error: Exception, snapshot: ModelSnapshot) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if origin.of_file(frame.filename) not in origin.VERSIONED]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    if "DataDependent" in type(error).__name__:
        return (
            f"cannot trace {label}: its Python{where} depends on a tensor's values; use tensor "
            "operations such as torch.where there, or torch.compile(backend='ascend_graph')"
        )
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    for layer in callers:
        if ".quantized" in type(layer).__module__ and id(layer) in snapshot.root.paths:
            return (
                f"cannot trace {label}: {snapshot.root.paths[id(layer)][0]} is a quantised "
                f"{type(layer).__name__}, whose packed weights no graph can take; use the model "
                "as it was before quantising, or run it eagerly"
            )
    return f"cannot trace {label}{where}: {summary(error)}"
