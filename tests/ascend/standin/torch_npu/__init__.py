"""A stand-in for torch-npu's native code and `torch.npu`. The two compilers are the real ones.

STANDIN_CHIP names the chip, and STANDIN_MISSING lists operators that the library lacks.
"""

import sys
from types import ModuleType, SimpleNamespace

import torch
from support import vendor

library = vendor.host_device()
torch.utils.rename_privateuse1_backend("npu")

from . import npu  # noqa: E402

torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
__version__ = vendor.version()
# The numbers that stand for dtypes which torch lacks.
hifloat8, int4, float8_e8m0fnu, float4_e2m1fn_x2, float4_e1m2fn_x2 = 290, 285, 293, 296, 297
float8_e5m2, float8_e4m3fn = 291, 292


def __getattr__(name):
    if name.startswith("npu_"):
        return getattr(torch.ops.npu, name)
    raise AttributeError(f"module 'torch_npu' has no attribute {name!r}")


def get_npu_format(tensor):
    return 2  # ND


def _tensor_from_storage(metadata, storage):
    tensor = torch.empty(0, dtype=metadata["dtype"], device=metadata["device"])
    return tensor.set_(storage, metadata["storage_offset"], metadata["size"], metadata["stride"])


_C = SimpleNamespace(
    _npu_getCheckpointState=lambda device, pool: None,
    _construct_storage_from_data_pointer=torch._C._construct_storage_from_data_pointer,
    _construct_NPU_Tensor_From_Storage_And_Metadata=_tensor_from_storage,
)


def _provide(name, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    return module


npu.utils = _provide(
    "torch_npu.npu.utils",
    get_cann_version=lambda module="CANN": {"DRIVER": "25.5.0"}.get(module, ""),
    _is_gte_cann_version=lambda version, module="CANN": True,
)
_provide("torch_npu.npu._backends", get_soc_version=lambda: 223)
_provide("torch_npu.utils")
_provide(
    "torch_npu.utils._error_code",
    ErrCode=SimpleNamespace(PARAM=1, VALUE=2, TYPE=3, INTERNAL=4, NOT_SUPPORT=5),
    ops_error=lambda code: "",
    pta_error=lambda code: "",
)

from . import graph_engine, operators  # noqa: E402

operators.register()
sys.modules["torchair.core._torchair"] = graph_engine
_provide("torchair.core._npu_graph_executor")
sys.path.append(str(vendor.unpacked() / "dynamo"))
