"""A kernel of the mock refuses what the vendor's documents rule out."""

import os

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
    require(tensors[0].dtype != torch.bfloat16 or is_a2(), "bfloat16 from A2")


def halves(*tensors):
    alike(*tensors)
    require(tensors[0].dtype != torch.float32, "float16 or bfloat16")


def contiguous(*tensors):
    require(all(each.is_contiguous() for each in tensors), "contiguous tensors")


def _chip():
    return os.environ.get("MOCK_NPU_CHIP", "Ascend910B3")


def is_a2():
    return torch.npu.is_bf16_supported() and not _chip().startswith("Ascend310")


def from_a2(*older):
    """`older` are the chips before A2 that have the operator too."""
    has_it = is_a2() or _chip().startswith(tuple(f"Ascend{name}" for name in older))
    require(has_it, "an A2 or later chip")


def not_empty(tensor):
    require(tensor.numel(), "no empty tensor")


def paged(cache, table, lengths, block):
    """Of every attention over a paged cache."""
    blocks = [-(-int(length) // block) for length in lengths]
    require(table.dtype == torch.int32 and table.ndim == 2, "a 2-D table of int32")
    require(len(table) == len(blocks) and max(blocks) <= table.shape[1], "a row for each sequence")
    require(table.shape[1] * block <= 262144, "a context of at most 262144")
    require(sum(blocks) <= len(cache), "no more blocks in a call than the cache has")
    require(cache.numel() < 2**31, "a cache that int32 can index")


def dtype_of(given):
    """Some operators take a dtype's number."""
    return given if isinstance(given, torch.dtype) else DTYPES[given]
