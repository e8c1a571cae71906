"""Kernels for the vendor's own operators, which hold its documented limits. They get CPU tensors.

MOCK_NPU_MISSING lists operators that this CANN lacks. MOCK_NPU_WRONG lists ones that compute
wrongly, each as `operator[:eager|ge[:dtype[:last dimension]]]`.
"""

import ctypes
import math
import os

import torch

from mock_cann import mla_operators, moe_operators, record, serving_operators
from mock_cann.limits import (
    alike,
    contiguous,
    dtype_of,
    from_a2,
    halves,
    is_a2,
    not_empty,
    paged,
    require,
)

# Memory, layout and the choice of a kernel: these are torch-npu's own work, and not CANN's.
_KEPT = """
    empty empty_like empty_strided empty_with_format unsafe_empty_with_format new_empty_strided
    resize_ resize_as_ set_ as_strided_ is_set_to record_stream is_pinned _pin_memory _unsafe_view
    copy_ clone contiguous _to_copy _copy_from_and_resize _local_scalar_dense _lazy_clone
    get_npu_format get_storage_size npu_reshape
    npu_dtype_cast_ scaled_dot_product_attention
"""
_ND = 2
_library = torch.library.Library("mock_cann", "DEF")
_overrides = torch.library.Library("npu", "IMPL")
_aten = torch.library.Library("aten", "IMPL")


def rms_norm(x, gamma, epsilon=1e-6):
    alike(x, gamma), from_a2("310P", "910")
    require(is_a2() or x.shape[-1] * x.itemsize >= 32, "before A2, rows of 32 bytes")
    require(2 <= x.ndim <= 8, "2 to 8 dimensions")
    return _normalised(x, gamma, epsilon)


def _normalised(x, gamma, epsilon):
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * rstd * gamma.float()).to(x.dtype), rstd


def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    alike(x1, x2, gamma), from_a2("310P"), not_empty(x1)
    require(x1.shape == x2.shape and x1.ndim <= 8, "equal shapes of at most 8 dimensions")
    return *_normalised(x1 + x2, gamma, epsilon), x1 + x2


def swiglu(x, dim=-1):
    alike(x), from_a2(), not_empty(x), contiguous(x)
    require(x.ndim <= 8 and x.shape[dim] % 2 == 0, "at most 8 dimensions, and two halves")
    gate, up = x.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)


def rotary_mul(x, cos, sin, *mode):
    require(x.shape[-1] % 2 == 0 and x.shape[-1] < 896, "an even head size below 896")
    by_name = {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
    }
    shapes = []
    for layout, of_cos in by_name.items():
        sizes = dict(zip(layout, x.shape, strict=False)) | {"1": 1}
        if max(sizes["B"], sizes["N"]) < 1000:
            shapes += [tuple(map(sizes.get, each)) for each in of_cos[: 3 if is_a2() else 1]]
    require(cos.shape in shapes, "batch and heads under 1000, and cos in a documented layout")
    return _rotated(x, cos, sin)


def rotary_mul_in_ge(x, cos, sin):
    require(x.shape[-1] % 64 == 0, "in GE, a head size that is a multiple of 64")
    require(x.numel() // cos.numel() < 1024, "in GE, a broadcast of under 1024")
    return _rotated(x, cos, sin)


def _rotated(x, cos, sin):
    alike(x, cos, sin), from_a2("310P", "910")
    is_plain = x.shape[-1] == 128 and x.numel() <= 1024 * cos.numel()
    require(is_a2() or is_plain, "before A2, a head size of 128 and a broadcast of at most 1024")
    require(x.ndim == cos.ndim == sin.ndim == 4, "4-D input")
    # The sequence may lie along any of the three axes. Batch and heads are the other two.
    require(sorted(x.shape[:3])[1] < 1000, "batch and heads under 1000")
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype).contiguous()


def scatter_nd_update_(x, indices, updates):
    require(indices.ndim >= 2 and x.dtype == updates.dtype, "2-D indices, one dtype")
    from_a2("310P", "910")
    require(x.dtype != torch.bfloat16 or is_a2(), "bfloat16 from A2")
    require(updates.shape == indices.shape[:-1] + x.shape[indices.shape[-1] :], "matching shapes")
    columns = indices.long().unbind(-1)
    require(
        all(0 <= c.min() <= c.max() < n for c, n in zip(columns, x.shape, strict=False)), "range"
    )
    return x.index_put_(columns, updates)


def attention(query, key, value, **given):
    from_a2(), halves(query, key, value)
    if given.get("input_layout") == "TND":
        return serving_operators.packed_attention(query, key, value, **given)
    if given.get("query_rope") is not None:
        return mla_operators.decode_attention(query, key, value, **given)
    table, heads, block = given["block_table"], given.get("num_heads", 1), given["block_size"]
    kv_heads, size = given.get("num_key_value_heads") or heads, query.shape[2] // heads
    contiguous(query, key, value), paged(key, table, given["actual_seq_lengths_kv"], block)
    require(len(query) <= 65536 and key.shape[2] <= 65535, "at most 65536 rows, of 65535 keys")
    require(size <= 512 and heads <= 256 and heads // kv_heads <= 64, "heads")
    require(block % 16 == 0 and block <= 512, "blocks")
    require(given.get("input_layout", "BSH") == "BSH" and query.shape[1] == 1, "one BSH token")
    require(key.shape == value.shape and key.shape[1:] == (block, kv_heads * size), "cache shape")
    if (mask := given.get("atten_mask")) is not None:
        require(mask.shape[-1] >= table.shape[1] * block, "a mask as long as the table")
    rows = []
    for row, length in enumerate(map(int, given["actual_seq_lengths_kv"])):
        keys, values = (
            cache[table[row, : -(-length // block)].long()]
            .view(-1, kv_heads, size)[:length]
            .float()
            .repeat_interleave(heads // kv_heads, 1)
            for cache in (key, value)
        )
        scores = torch.einsum("hd,thd->ht", query[row].float().view(heads, size), keys)
        if mask is not None:
            scores = scores.masked_fill(mask[row].view(-1)[:length], -torch.inf)
        weights = (scores * given.get("scale", 1.0)).softmax(-1)
        rows.append(torch.einsum("ht,thd->hd", weights, values))
    return torch.stack(rows).view(query.shape).to(query.dtype), query.new_empty(0).float()


def attention_out(*arguments, out, workspace=None, **given):
    out[0].copy_(attention(*arguments, **given)[0])
    return tuple(out)


def flash_attention(query, key, value, heads, layout, mask, scale, keep, sparse_mode):
    alike(query, key, value)
    require(layout == "BNSD" and keep == 1, "in the mock, BNSD with no dropout")
    require(query.shape[1] == heads and heads % key.shape[1] == 0, "heads in equal groups")
    require(value.shape[3] <= key.shape[3] == query.shape[3] <= 768, "head sizes")
    keys, values = (t.float().repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
    scores = query.float() @ keys.mT * scale
    if sparse_mode:
        require((sparse_mode, *mask.shape) == (2, 2048, 2048), "the compressed causal mask")
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
    elif mask is not None:
        require(mask.ndim in (2, 4) and mask.shape[-2:] == scores.shape[2:], "a whole mask")
    if mask is not None:
        scores = scores.masked_fill(mask, -math.inf)
    statistics = torch.zeros(*query.shape[:3], 8)
    output = (scores.softmax(-1).nan_to_num(0) @ values).to(query.dtype)
    return output, statistics, statistics.clone(), query.new_empty(0)


def fusion_attention(*tensors_and_layout, **given):
    [query, key, value, heads, layout], rest = tensors_and_layout[:5], tensors_and_layout[5:]
    schema = torch.ops.npu.npu_fusion_attention_v3.default._schema
    named = {each.name: each.default_value for each in schema.arguments[5:]}
    named |= dict(zip(named, rest, strict=False)) | given
    names = ("atten_mask", "scale", "keep_prob", "sparse_mode")
    return flash_attention(query, key, value, heads, layout, *(named[name] for name in names))


def _cast(x, dtype, *rest):
    return x.to(dtype_of(dtype), copy=True)


_NO_DROPOUT = (torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long))
KERNELS = {
    **mla_operators.KERNELS,
    **moe_operators.KERNELS,
    **serving_operators.KERNELS,
    "npu_dtype_cast": _cast,
    "_npu_dtype_cast": _cast,
    "npu_rms_norm": rms_norm,
    "npu_add_rms_norm": add_rms_norm,
    "npu_swiglu": swiglu,
    "npu_rotary_mul": rotary_mul,
    "npu_scatter_nd_update_": scatter_nd_update_,
    "npu_scatter_nd_update": lambda x, *rest: scatter_nd_update_(x.clone(), *rest),
    "npu_fusion_attention": lambda *a, **k: (*fusion_attention(*a, **k), 0, 0, 0),
    "npu_fusion_attention_v3": lambda *a, **k: (*fusion_attention(*a, **k), *_NO_DROPOUT),
    "npu_fused_infer_attention_score": attention,
    "npu_fused_infer_attention_score.out": attention_out,
    "_npu_fused_infer_attention_score_get_max_workspace": lambda q, *rest, **more: q.new_empty(1),
}


def with_faults(name, mode, kernel):
    """The kernel, with the faults that a test has asked for."""

    def run(*arguments, **keywords):
        if name in os.environ.get("MOCK_NPU_MISSING", "").split():
            raise RuntimeError(f"aclnn kernel of {name} not in libopapi.so")
        result = kernel(*arguments, **keywords)
        if result is None:
            return None
        first = result if isinstance(result, torch.Tensor) else result[0]
        case = (
            f"{name}:{mode}:{str(first.dtype).removeprefix('torch.')}:{[*first.shape[-1:], 0][0]}:"
        )
        if case.startswith(tuple(f"{w}:" for w in os.environ.get("MOCK_NPU_WRONG", "").split())):
            first.neg_()
        return result

    return run


def _format_cast(x, acl_format, *rest, **more):
    """The tensor is marked with the format. Its elements stay in the plain order."""
    import torch_npu

    if "npu_format_cast" in os.environ.get("MOCK_NPU_MISSING", "").split():
        raise RuntimeError("aclnn kernel of npu_format_cast not in libopapi.so")
    if torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"enable":
        acl_format = _ND  # as torch-npu does, with only a warning
    cast = torch_npu.empty_with_format(
        x.shape, dtype=x.dtype, device=x.device, acl_format=acl_format
    )
    on_host(cast).copy_(on_host(x))
    return cast


def _widening_mm(x, weight, out_dtype):
    halves(x, weight), alike(x, weight)
    require(out_dtype in (x.dtype, torch.float32), "a result of the same dtype, or of float32")
    return (x.float() @ weight.float()).to(out_dtype)


def on_host(tensor):
    """The same memory."""
    if tensor.is_cpu or not tensor.numel():
        return tensor.cpu()
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _register():
    for name, kernel in KERNELS.items():
        packet, _, overload = name.partition(".")
        if not hasattr(torch.ops.npu, packet):
            continue  # in an older torch-npu
        schema = getattr(getattr(torch.ops.npu, packet), overload or "default")._schema
        _library.define(str(schema).removeprefix("npu::"))
        _library.impl(name, with_faults(packet, "eager", kernel), "CPU")
    ctypes.CDLL("libmock_kernels.so").replace_kernels(f" {' '.join(_KEPT.split())} ".encode())
    for name in ("npu_format_cast", "_npu_format_cast"):
        _overrides.impl(name, _format_cast, "PrivateUse1")
    _aten.impl("mm.dtype", _widening_mm, "CPU")  # torch has it only for devices


_register()
record.this_process()
