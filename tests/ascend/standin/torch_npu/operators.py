"""`torch.ops.npu`: the vendor's schemas and shape functions, over kernels that hold its limits."""

import os
import re
import runpy
import warnings

import torch
import yaml
from support import vendor

from . import npu

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_library = torch.library.Library("npu", "DEF")


def _require(condition, limit):
    if not condition:
        raise RuntimeError(f"outside the operator's limits: {limit}")


def _alike(*tensors):
    _require(tensors[0].dtype in FLOATS and len({t.dtype for t in tensors}) == 1, "one float dtype")


def rms_norm(x, gamma, epsilon=1e-6):
    _alike(x, gamma)
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * rstd * gamma.float()).to(x.dtype), rstd


def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    _alike(x1, x2, gamma)
    _require(x1.shape == x2.shape, "equal shapes")
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def swiglu(x, dim=-1):
    _alike(x)
    gate, up = x.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)


def rotary_mul(x, cos, sin, *mode):
    _alike(x, cos, sin)
    _require(x.ndim == cos.ndim == sin.ndim == 4, "4-D input")
    _require(x.shape[3] % 2 == 0 and x.shape[3] < 896, "an even head size below 896")
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype).contiguous()


def scatter_nd_update_(x, indices, updates):
    _require(indices.ndim >= 2 and x.dtype == updates.dtype, "2-D indices, one dtype")
    is_a2_or_a3 = npu.get_device_name().startswith(("Ascend910B", "Ascend910_93"))
    _require(x.dtype != torch.bfloat16 or is_a2_or_a3, "bfloat16 only on A2 and A3")
    _require(updates.shape == indices.shape[:-1] + x.shape[indices.shape[-1] :], "matching shapes")
    columns = indices.long().unbind(-1)
    _require(
        all(0 <= c.min() <= c.max() < n for c, n in zip(columns, x.shape, strict=False)), "range"
    )
    return x.index_put_(columns, updates)


def grouped_matmul(xs, weights, *, group_list, split_item, group_type, **defaults):
    [x], [stack] = xs, weights
    _alike(x, stack)
    _require((split_item, group_type, group_list.dtype) == (2, 0, torch.int64), "groups of rows")
    _require(x.ndim == 2 and x.shape[1] == stack.shape[1] < 65536, "an inner axis under 65536")
    _require(len(group_list) == len(stack) and group_list[-1] == len(x), "an end for each group")
    groups = x.float().tensor_split(group_list.tolist()[:-1])
    return [
        torch.cat([rows @ w.float() for rows, w in zip(groups, stack, strict=True)]).to(x.dtype)
    ]


def attention(query, key, value, **given):
    table, heads, block = given["block_table"], given.get("num_heads", 1), given["block_size"]
    kv_heads, size = given.get("num_key_value_heads") or heads, query.shape[2] // heads
    _require(query.dtype == key.dtype == value.dtype != torch.float32, "float16 or bfloat16")
    _require(size <= 512 and heads <= 256 and heads // kv_heads <= 64, "heads")
    _require(block % 16 == 0 and block <= 512 and table.dtype == torch.int32, "blocks")
    _require(given.get("input_layout", "BSH") == "BSH" and query.shape[1] == 1, "one BSH token")
    _require(key.shape == value.shape and key.shape[1:] == (block, kv_heads * size), "cache shape")
    _require(key.numel() < 2**31, "a cache that int32 can index")
    if (mask := given.get("atten_mask")) is not None:
        _require(mask.shape[-1] >= table.shape[1] * block, "a mask as long as the table")
    rows = []
    for row, length in enumerate(map(int, given["actual_seq_lengths_kv"])):
        keys, values = (
            cache[table[row].long()]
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


KERNELS = {
    "npu_rms_norm": rms_norm,
    "npu_add_rms_norm": add_rms_norm,
    "npu_swiglu": swiglu,
    "npu_rotary_mul": rotary_mul,
    "npu_grouped_matmul": grouped_matmul,
    "npu_scatter_nd_update_": scatter_nd_update_,
    "npu_scatter_nd_update": lambda x, *rest: scatter_nd_update_(x.clone(), *rest),
    "npu_fused_infer_attention_score": attention,
    "npu_fused_infer_attention_score.out": attention_out,
    "_npu_fused_infer_attention_score_get_max_workspace": lambda q, *rest, **more: q.new_empty(1),
}


def _unless_missing(name, kernel):
    def run(*arguments, **keywords):
        if name in os.environ.get("STANDIN_MISSING", "").split():
            raise RuntimeError(f"aclnn kernel of {name} not in libopapi.so")
        return kernel(*arguments, **keywords)

    return run


def register():
    listing = vendor.unpacked() / "csrc/aten/npu_native_functions_by_codegen.yaml"
    for declared in yaml.load(listing.read_text(), yaml.CSafeLoader)["custom"]:
        # The native library registers this pair of outputs as one list.
        schema = re.sub(
            r"Tensor\(a!\) attention_out, Tensor\(b!\) softmax_lse\) -> .*",
            "Tensor[] out) -> (Tensor, Tensor)",
            declared["func"],
        )
        _library.define(schema)
    for name, kernel in KERNELS.items():
        _library.impl(name, _unless_missing(name, kernel), "PrivateUse1")
    with warnings.catch_warnings(action="ignore"):
        shapes = vendor.unpacked() / "op_plugin/meta/_meta_registrations.py"
        register.shape_functions = runpy.run_path(str(shapes))
