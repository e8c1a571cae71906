"""A kernel of the mock refuses what the vendor's documents rule out."""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
DTYPES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    11: torch.bool,
    15: torch.bfloat16,
}


def require(condition, limit):
    if not condition:
        raise RuntimeError(f"outside the operator's limits: {limit}")


def alike(*tensors):
    require(tensors[0].dtype in FLOATS and len({t.dtype for t in tensors}) == 1, "one float dtype")
    require(tensors[0].dtype != torch.bfloat16 or torch.npu.is_bf16_supported(), "bfloat16 from A2")


def halves(*tensors):
    alike(*tensors)
    require(tensors[0].dtype != torch.float32, "float16 or bfloat16")


def contiguous(*tensors):
    require(all(each.is_contiguous() for each in tensors), "contiguous tensors")


def from_a2():
    require(torch.npu.is_bf16_supported(), "an A2 or later chip")


def dtype_of(given):
    """Some operators take a dtype's number."""
    return given if isinstance(given, torch.dtype) else DTYPES[given]
