"""ACL graphs. Only their source can be stored: each process captures them again as it loads."""

import functools
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend.compilers.ascend import vendor
from graph_backend.compilers.ascend.expansion import Expanded
from graph_backend.compilers.ascend.loaded import LoadedGraph
from graph_backend.compilers.ascend.passes.fusion import fuse
from graph_backend.compilers.base import Files, Function, Piece
from graph_backend.compilers.source import load_forward, render
from graph_backend.devices import npu

# Passes that assume a graph without writes are off, since ours writes in place already. Outputs are
# cloned, since the next replay of any graph in the pool overwrites them.
_SETTINGS: dict[str, dict[str, Any]] = {
    "npugraph_ex": {
        "remove_noop_ops": False,
        "remove_cat_ops": False,
        "pattern_fusion_pass": False,
        "inplace_pass": False,
        "input_inplace_pass": False,
        "reuse_graph_pool_in_same_fx": False,
        "clone_output": True,
    },
    "torchair": {
        "mode": "reduce-overhead",
        "experimental_config.remove_noop_ops": False,
        "experimental_config.pattern_fusion_pass": False,
        "debug.aclgraph.remove_cat_ops": False,
        "debug.aclgraph.disable_reinplace_inplaceable_ops_pass": True,
        "debug.aclgraph.disable_reinplace_input_mutated_ops_pass": True,
        "debug.aclgraph.disable_mempool_reuse_in_same_fx": True,
        "debug.aclgraph.enable_output_clone": True,
    },
}
# Where an engine captures the whole step itself, a piece only launches its kernels.
_INSIDE_A_CAPTURE = {"force_eager": True, "clone_input": False, "clone_output": False}
_UNCAPTURED = "fused.py"
_FROZEN = {"npugraph_ex": "frozen_parameter", "torchair": "experimental_config.frozen_parameter"}


class AclGraphCompiler(vendor.VendorCompiler):
    kind = "an ACL graph"

    @property
    def _captured_by_engine(self) -> bool:
        return bool(self.options.get("captured_by_engine"))

    def binds_weights(self) -> bool:
        """For other weights the vendor captures again, and then updates only the last capture."""
        return not self._captured_by_engine

    def refusal(self, node: fx.Node) -> str | None:
        """A capture allows nothing that waits for the device."""
        if (reason := super().refusal(node)) is not None:
            return reason
        if not isinstance(node.target, private.OpOverload) or node.target.namespace != "aten":
            return None
        if _falls_back_to_cpu(node.target):
            return "torch-npu runs it on the CPU"
        indices = private.named_arguments(node).get("indices")
        if isinstance(indices, list | tuple):
            dtypes = [index.meta["spec"].dtype for index in indices if index and index.meta["spec"]]
            if torch.bool in dtypes:
                return "it reads a mask on the CPU"
        return None

    def convert(self, piece: Piece) -> Files:
        if not piece.sizes:
            return super().convert(piece)
        # A capture needs fixed shapes. Each fused operator finds the vendor's kernel as it runs.
        graph = piece.copy_of_graph()
        fuse(graph)
        return {_UNCAPTURED: render(graph, piece.sizes).encode()}

    def load(self, files: Files) -> Function:
        return load_forward(files[_UNCAPTURED]) if _UNCAPTURED in files else super().load(files)

    def generate(self, expanded: Expanded) -> Files:
        settings = vendor.package(self.name).CompilerConfig()
        frozen = {_FROZEN[self.name]: self.freezes(expanded)}
        inside = _INSIDE_A_CAPTURE if self._captured_by_engine else {}
        for path, value in (_SETTINGS[self.name] | frozen | inside).items():
            *groups, name = path.split(".")
            group = functools.reduce(getattr, groups, settings)
            if hasattr(group, name):  # an older release lacks some passes
                setattr(group, name, value)
        return self.run_compiler(expanded, settings, {})

    def wrap(self, names: dict[str, Any], files: Files) -> LoadedGraph:
        device = npu.torch_npu().npu.current_device()
        if not self._captured_by_engine:
            settings = names["aclgraph_cache_info"]
            settings.stream, settings.pool, _ = _capture_stream_and_pool(device)
            names["acl_graph"].load(settings)
        if names["LENGTH_INPUTS"] and _attention_device() != device:
            raise InputError(
                f"this process serves paged attention from ACL graphs on npu:{_attention_device()} "
                "already; start another process for each device"
            )
        return LoadedGraph(names, captured_by_engine=self._captured_by_engine)


@functools.cache
def _attention_device() -> int:
    """The vendor updates attention's lengths through one stream for the whole process."""
    return int(npu.torch_npu().npu.current_device())


@functools.cache
def _capture_stream_and_pool(device_index: int) -> tuple[Any, Any, Any]:
    """Graphs share a pool's memory only if they were captured on one stream.

    A pool ends with its last graph, so a graph of one kernel keeps it for those to come.
    """
    module = npu.torch_npu().npu
    stream, pool, keeper = module.Stream(), module.graph_pool_handle(), module.NPUGraph()
    with module.graph(keeper, pool=pool, stream=stream):
        torch.zeros(1, device="npu")
    return stream, pool, keeper


@functools.cache
def _falls_back_to_cpu(operator: Any) -> bool:
    packet = operator.overloadpacket
    overloads = [getattr(packet, name) for name in packet.overloads()]
    dispatched = [each for each in overloads if private.is_dispatched(each)]
    if operator.is_view or any(private.has_kernel(each, "PrivateUse1") for each in dispatched):
        return False
    is_composite = private.has_kernel(operator, "CompositeExplicitAutograd")
    return not is_composite and any(private.has_kernel(each, "CPU") for each in dispatched)
