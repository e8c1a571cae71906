"""Kernels for linear attention. vllm-ascend imports them for every model, and they need CANN."""

import itertools

import torch
from mock_cann import linear_attention
from mock_cann.streams import on_stream


def causal_conv1d_fn(x, weight, bias, *, conv_states, head_num=0, **given):
    """With `head_num`, heads come first in the result."""
    where = given["query_start_loc"], given["cache_indices"], given["has_initial_state"]
    out, operands = torch.empty_like(x), (x, weight, bias, conv_states)
    on_stream(linear_attention.convolve, out, *operands, *where, given["activation"])
    return out.view(len(x), head_num, -1).transpose(0, 1).contiguous() if head_num else out


def causal_conv1d_update(x, states, weight, *, bias, activation, out, **given):
    where = given["query_start_loc"], given["conv_state_indices"], None
    on_stream(linear_attention.convolve, out, x, weight, bias, states, *where, activation)
    return out


def recurrent_gated_delta_rule(query, key, value, states, **given):
    on_stream(
        linear_attention.decode, out := torch.empty_like(value), query, key, value, states, **given
    )
    return out


def chunk_gated_delta_rule_fwd(q, k, v, g, beta, *, initial_state, layout, **given):
    """Tokens come first in the result, whatever the layout."""
    q, k, v = (x[0].transpose(0, 1) if layout == "BNSD" else x[0] for x in (q, k, v))
    if given["use_qk_l2norm_in_kernel"]:
        q, k = (torch.nn.functional.normalize(x.float(), dim=-1) for x in (q, k))
    out, final = v.new_empty(v.shape), initial_state.clone()
    for row, (start, end) in enumerate(itertools.pairwise(given["cu_seqlens"])):
        rows = [each[start:end] for each in (out, q, k, v, g[0], beta[0])]
        state = final[row] if given["state_v_first"] else final[row].mT
        on_stream(linear_attention.recur, *rows[:4], state, *rows[4:], given["scale"])
    return out[None], final


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)

    def kernel(*arguments, **keywords):
        raise RuntimeError(f"the mock of CANN has no kernel for fla_npu's {name}")

    return kernel
