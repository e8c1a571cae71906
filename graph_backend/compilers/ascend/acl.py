"""ACL graphs. Only their source can be stored: each process captures them again as it loads."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from graph_backend.compilers.ascend import vendor
from graph_backend.compilers.ascend.expansion import expand
from graph_backend.compilers.base import Files, Function, Piece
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
_FROZEN = {"npugraph_ex": "frozen_parameter", "torchair": "experimental_config.frozen_parameter"}


class AclGraphCompiler(vendor.VendorCompiler):
    def convert(self, piece: Piece) -> Files:
        settings = vendor.package(self.name).CompilerConfig()
        frozen = {_FROZEN[self.name]: self.options.get("enable_frozen_parameter", False)}
        inside = _INSIDE_A_CAPTURE if self.options.get("captured_by_engine") else {}
        for path, value in (_SETTINGS[self.name] | frozen | inside).items():
            *groups, name = path.split(".")
            group = functools.reduce(getattr, groups, settings)
            if hasattr(group, name):  # an older release lacks some passes
                setattr(group, name, value)
        return self.generate(piece, expand(piece, {}, lengths_as_numbers=True), settings, {})

    def load(self, files: Files) -> Function:
        names = self.execute(files)
        names["aclgraph_cache_info"].pool = _pool()
        names["acl_graph"].load(names["aclgraph_cache_info"])
        kernel: Function = names["kernel"]
        length_inputs: list[int] = names["LENGTH_INPUTS"]

        def run(*inputs: torch.Tensor) -> Sequence[Any]:
            # The vendor copies tensors into fixed buffers, and updates attention with the numbers.
            return kernel(*inputs, *(n for index in length_inputs for n in inputs[index].tolist()))

        return run


@functools.cache
def _pool() -> Any:
    return npu.torch_npu().npu.graph_pool_handle()
