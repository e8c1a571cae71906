"""gloo computes the collectives of each HCCL group, in the stream's order."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.utils._pytree import tree_map_only
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

from mock_cann import streams
from mock_cann.operators import on_host

_COLLECTIVES = """
    allreduce_ allgather_ _allgather_base_ reduce_scatter_ _reduce_scatter_base_ alltoall_
    alltoall_base_ broadcast_ barrier
"""
_library = torch.library.Library("c10d", "IMPL")
_twins = {}


def _twin(group):
    if group.group_name not in _twins:
        store = dist.PrefixStore("mock_cann", group.get_group_store())
        members = store, group.rank(), group.size()
        gloo = dist.ProcessGroup.BackendType.GLOO
        twin = _twins[group.group_name] = dist.ProcessGroup(*members)
        twin._set_default_backend(gloo)
        twin._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(*members))
    return _twins[group.group_name]


def _over_gloo(operator):
    at = [each.name for each in operator._schema.arguments].index("process_group")
    gives_tensors = len(operator._schema.returns) == 2

    def kernel(*arguments):
        given = tree_map_only(torch.Tensor, on_host, list(arguments))
        given[at] = _twin(dist.ProcessGroup.unbox(given[at])).boxed()

        def run():
            with torch.inference_mode():
                result = operator(*given)
                dist.Work.unbox(result[1] if gives_tensors else result).wait()

        streams.launch(run)
        return (arguments[0], FakeWork().boxed()) if gives_tensors else FakeWork().boxed()

    return kernel


def install():
    for name in _COLLECTIVES.split():
        kernel = _over_gloo(getattr(torch.ops.c10d, name).default)
        _library.impl(name, kernel, "PrivateUse1", allow_override=True)
    ProcessGroupHCCL.get_hccl_comm_name = lambda backend, *given, **more: "mock"
