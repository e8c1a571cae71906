"""GE's operators, as far as tests reach them. `a` holds a call's attributes."""

import functools

import torch

from . import mla_operators, moe_operators, operators

F = torch.nn.functional


def dtype_of(number):
    from torchair.ge._ge_graph import ge_type_to_torch_type

    return ge_type_to_torch_type(number)


def _ints(tensor):
    return tensor.reshape(-1).tolist()


def _product(x, y, flip_x, flip_y, bias=None):
    assert x.dtype == y.dtype
    product = (x.mT if flip_x else x).float() @ (y.mT if flip_y else y).float()
    return (product if bias is None else product + bias).to(x.dtype)


def _grouped_product(a, x, weights, *rest):
    named = _named(a, "split_item group_type group_list_type")
    return moe_operators.grouped_matmul([x], [weights], group_list=rest[5], **named)


def _named(a, names):
    return {name: a[name] for name in names.split()}


def _gating(a, x, bias, *hashing):
    names = "k_group group_count group_select_mode renorm norm_type routed_scaling_factor eps"
    return moe_operators.gating_top_k(x, a["k"], bias=bias, **_named(a, names))


def _init_routing(a, x, experts, *quantising):
    names = "expert_num active_expert_range expert_tokens_num_type expert_tokens_num_flag"
    return moe_operators.init_routing(x, experts, **_named(a, f"{names} quant_mode row_idx_type"))


def _finalize_routing(a, rows, places, skip1, skip2, bias, scales, experts):
    given = rows, skip1, skip2, bias, scales, places, experts
    return moe_operators.finalize_routing(*given, a["drop_pad_mode"])


def _write_latent(a, *given):
    rows = mla_operators.kv_rmsnorm_rope_cache(*given[:7], **_named(a, "epsilon cache_mode"))
    return *given[5:7], *rows


def _head_product(a, x, weight, *rest):
    return mla_operators.transpose_batchmatmul(x, weight, **_named(a, "perm_x1 perm_x2 perm_y"))


def _strided_slice(a, x, begin, end, *rest):
    axes, steps = (range(x.ndim), *rest) if len(rest) == 1 else (_ints(rest[0]), rest[1])
    steps = [1] * x.ndim if steps is None else _ints(steps)
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, _ints(begin), _ints(end), steps, strict=False):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _slice(a, x, offsets, sizes):
    pairs = zip(_ints(offsets), _ints(sizes), strict=True)
    return x[tuple(slice(start, None if size < 0 else start + size) for start, size in pairs)]


def _split(a, x, sizes, axis):
    rest = x.shape[int(axis)] - int(sizes.clamp(min=0).sum())
    return x.split([rest if size < 0 else size for size in _ints(sizes)], int(axis))


def _gather(a, x, indices, axis):
    axis = int(axis) % x.ndim
    assert a["negative_index_support"] or indices.min() >= 0
    return x[(slice(None),) * axis + (indices.long(),)]


def _index(a, x, mask, *rest):
    indices = iter(rest)
    return x[tuple(next(indices).long() if used else slice(None) for used in _ints(mask))]


def _reduce(function):
    return lambda a, x, axes: function(x, _ints(axes), keepdim=a["keep_dims"]).to(x.dtype)


def _layer_norm(a, x, shape, weight, bias):
    normed = F.layer_norm(x, _ints(shape), weight, bias, a["epsilon"])
    return normed, None, None


def _pad(a, x, amounts, value):
    pairs = amounts.view(-1, 2).flip(0)
    return F.pad(x, _ints(pairs), value=value.item())


def _convolution(a, x, weight, bias, offset):
    assert x.dtype == weight.dtype
    steps = a["strides"][2:], a["pads"][::2], a["dilations"][2:]
    return F.conv2d(x, weight, bias, *steps, a["groups"])


def _batch_norm(a, x, *parameters):
    weight, bias, mean, variance = (each.float() for each in parameters)
    return F.batch_norm(x.float(), mean, variance, weight, bias, eps=a["epsilon"]).to(x.dtype)


def _max_pool(a, x):
    window = (a[name][1:3] for name in ("ksize", "strides", "pads", "dilation"))
    return F.max_pool2d(x, *window, a["ceil_mode"]), None


def _flash_attention(a, query, key, value, shift, drop_mask, padding_mask, mask, *rest):
    sizes, scale = (a["head_num"], a["input_layout"]), (a["scale_value"], a["keep_prob"])
    output, *statistics = operators.flash_attention(
        query, key, value, *sizes, mask, *scale, a["sparse_mode"]
    )
    return *statistics, output


def _fused(name, kernel):
    return operators.with_faults(name, "ge", kernel)


ELEMENTWISE = {
    "Add": torch.add,
    "AddV2": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "RealDiv": torch.div,
    "FloorDiv": torch.floor_divide,
    "Pow": torch.pow,
    "Square": torch.square,
    "Neg": torch.neg,
    "Rsqrt": torch.rsqrt,
    "Sqrt": torch.sqrt,
    "Exp": torch.exp,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Swish": F.silu,
    "Relu": F.relu,
    "Gelu": functools.partial(F.gelu, approximate="tanh"),
    "Abs": torch.abs,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Erf": torch.erf,
    "Erfinv": torch.erfinv,
    "Floor": torch.floor,
    "FloorMod": torch.remainder,
    "Reciprocal": torch.reciprocal,
    "Expm1": torch.expm1,
    "Sign": torch.sign,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "ClipByValueV2": torch.clamp,
    "ClipByValue": torch.clamp,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "LogicalOr": torch.logical_or,
    "LogicalAnd": torch.logical_and,
    "LogicalNot": torch.logical_not,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Identity": torch.clone,
    "TensorMove": torch.clone,
    "ZerosLike": torch.zeros_like,
    "OnesLike": torch.ones_like,
}
OTHERS = {
    "NetOutput": lambda a, *outputs: list(outputs),
    "Cast": lambda a, x: x.to(dtype_of(a["dst_type"])),
    "Muls": lambda a, x: (x * a["value"]).to(x.dtype),
    "Shape": lambda a, x: torch.tensor(x.shape, dtype=dtype_of(a["dtype"])),
    "Reshape": lambda a, x, shape: x.reshape(_ints(shape)),
    "Transpose": lambda a, x, order: x.permute(_ints(order)),
    "Unsqueeze": lambda a, x: functools.reduce(torch.unsqueeze, a["axes"], x),
    "Squeeze": lambda a, x: x.squeeze(a["axis"]) if a["axis"] else x.squeeze(),
    "ExpandDims": lambda a, x, axis: x.unsqueeze(int(axis)),
    "BroadcastTo": lambda a, x, shape: x.expand(_ints(shape)),
    "Expand": lambda a, x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Fill": lambda a, shape, value: value.expand(_ints(shape)),
    "Empty": lambda a, shape: torch.full(_ints(shape), 7).to(dtype_of(a["dtype"])),
    "Range": lambda a, *bounds: torch.arange(*(b.item() for b in bounds), dtype=bounds[0].dtype),
    "ConcatV2": lambda a, *given: torch.cat(given[:-1], int(given[-1])),
    "Pack": lambda a, *given: torch.stack(given, a["axis"]),
    "SplitV": _split,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "StridedSliceV2": _strided_slice,
    "GatherV2": _gather,
    "GatherElements": lambda a, x, indices: x.gather(a["dim"], indices.long()),
    "IndexByTensor": lambda a, x, *indices: _index(a, x, torch.tensor(a["indices_mask"]), *indices),
    "ScatterElements": lambda a, x, indices, rows: x.scatter(a["axis"], indices.long(), rows),
    "SelectV2": lambda a, condition, x, y: torch.where(condition, x, y),
    "MaskedFill": lambda a, x, mask, value: torch.where(mask, value.to(x.dtype), x),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "ReduceMax": _reduce(torch.amax),
    "ArgMaxWithValue": lambda a, x: tuple(x.max(a["dimension"], a["keep_dims"]))[::-1],
    "TopKV2": lambda a, x, k: tuple(x.topk(int(k), a["dim"], a["largest"])),
    "Sort": lambda a, x: tuple(x.sort(a["axis"], a["descending"])),
    "SoftmaxV2": lambda a, x: x.softmax(a["axes"][0]),
    "Triu": lambda a, x: x.triu(a["diagonal"]),
    "Tril": lambda a, x: x.tril(a["diagonal"]),
    "Tile": lambda a, x, times: x.repeat(_ints(times)),
    "Cumsum": lambda a, x, axis: x.cumsum(int(axis), dtype=x.dtype),
    "Gather": lambda a, x, indices: x[indices.long()],
    "ReduceStdWithMean": lambda a, x, mean: x.std(
        a["dim"], correction=a["correction"], keepdim=a["keepdim"]
    ),
    "ReduceAny": _reduce(torch.any),
    "ArgMaxV2": lambda a, x, axis: x.argmax(int(axis)),
    "SoftplusV2": lambda a, x: F.softplus(x, a["beta"], a["threshold"]),
    "PadV3": _pad,
    "Conv2D": _convolution,
    "BNInfer": _batch_norm,
    "MaxPoolWithArgmaxV1": _max_pool,
    "AdaptiveAvgPool2d": lambda a, x: F.adaptive_avg_pool2d(x, a["output_size"]),
    "LayerNormV4": _layer_norm,
    "MatMul": lambda a, x, y, b=None: _product(x, y, a["transpose_x1"], a["transpose_x2"], b),
    "MatMulV2": lambda a, x, y, b, _: _product(x, y, a["transpose_x1"], a["transpose_x2"], b),
    "BatchMatMul": lambda a, x, y: _product(x, y, a["adj_x1"], a["adj_x2"]),
    "RmsNorm": _fused("npu_rms_norm", lambda a, *x: operators.rms_norm(*x, a["epsilon"])),
    "AddRmsNorm": _fused(
        "npu_add_rms_norm", lambda a, *x: operators.add_rms_norm(*x, a["epsilon"])
    ),
    "RotaryMul": _fused("npu_rotary_mul", lambda a, *x: operators.rotary_mul_in_ge(*x)),
    "SwiGlu": _fused("npu_swiglu", lambda a, x: operators.swiglu(x, a["dim"])),
    "GroupedMatmul": _fused("npu_grouped_matmul", _grouped_product),
    "ScatterNdUpdate": _fused(
        "npu_scatter_nd_update_", lambda a, *x: operators.scatter_nd_update_(*x)
    ),
    "MoeGatingTopK": _fused("npu_moe_gating_top_k", _gating),
    "MoeGatingTopKSoftmax": _fused(
        "npu_moe_gating_top_k_softmax", lambda a, *x: moe_operators.gating_top_k_softmax(*x, a["k"])
    ),
    "MoeInitRoutingV3": _fused("npu_moe_init_routing_v2", _init_routing),
    "MoeFinalizeRoutingV2": _fused("npu_moe_finalize_routing", _finalize_routing),
    "InterleaveRope": _fused(
        "npu_interleave_rope", lambda a, *x: mla_operators.interleave_rope(*x)
    ),
    "KvRmsNormRopeCache": _fused("npu_kv_rmsnorm_rope_cache_v2", _write_latent),
    "TransposeBatchMatMul": _fused("npu_transpose_batchmatmul", _head_product),
    "FlashAttentionScore": _flash_attention,
}
