"""Those of vllm-ascend's own C++ operators for which it has no other path."""

import torch
import torch_npu

from mock_cann import linear_attention
from mock_cann.streams import on_stream

_library = torch.library.Library("_C_ascend", "FRAGMENT")


def composite(schema):
    """Defines an operator as a function of others."""

    def define(function):
        _library.impl(_library.define(schema), function, "CompositeExplicitAutograd")

    return define


def kernel(schema, compute, results):
    """Defines an operator. `compute` fills what `results` allocates from the same arguments."""

    def run(*given, **more):
        on_stream(compute, out := results(*given, **more), *given, **more)
        return out

    _library.impl(name := _library.define(schema), run, "PrivateUse1")
    _library.impl(name, results, "Meta")


@composite(
    "npu_add_rms_norm_bias(Tensor x, Tensor residual, Tensor weight, Tensor? bias=None,"
    " float epsilon=1e-6) -> (Tensor, Tensor, Tensor)"
)
def _(x, residual, weight, bias=None, epsilon=1e-6):
    normed, rstd, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed if bias is None else normed + bias, rstd, total


@composite("npu_gemma_rms_norm(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
def _(x, gamma, epsilon=1e-6):
    return torch_npu.npu_rms_norm(x, 1 + gamma, epsilon)


@composite(
    "moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode,"
    " int renorm, int norm_type, bool out_flag, float routed_scaling_factor, float eps,"
    " Tensor? bias_opt=None) -> (Tensor, Tensor, Tensor)"
)
def _(x, k, *given):
    names = "k_group group_count group_select_mode renorm norm_type out_flag routed_scaling_factor"
    named = zip([*names.split(), "eps", "bias"], given, strict=False)
    return torch_npu.npu_moe_gating_top_k(x, k, **dict(named))


@composite(
    "npu_moe_init_routing_custom(Tensor x, Tensor experts, *, Tensor? scale, int active_num,"
    " int expert_num, int expert_tokens_num_type, bool expert_tokens_num_flag, int quant_mode,"
    " int[2] active_expert_range) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _(x, experts, **given):
    return torch_npu.npu_moe_init_routing_v2(x, experts, **given)


@composite(
    "npu_fused_gdn_gating(Tensor A_log, Tensor a, Tensor b, Tensor bias) -> (Tensor, Tensor)"
)
def _(a_log, a, b, bias):
    g = -a_log.float().exp() * torch.nn.functional.softplus(a.float() + bias)
    return g[None], b.sigmoid()[None]


def _convolve(
    _, out, x, weight, states, bias, starts, slots, has_state, accepted, activation, *rest
):
    linear_attention.convolve(out, x, weight, bias, states, starts, slots, has_state, activation)


kernel(
    "npu_causal_conv1d_custom(Tensor output, Tensor x, Tensor weight, Tensor conv_state,"
    " Tensor? bias_opt, Tensor? query_start_loc_opt, Tensor? cache_indices_opt,"
    " Tensor? initial_state_mode_opt, Tensor? num_accepted_tokens_opt, int activation_mode,"
    " int pad_slot_id, int run_mode) -> ()",
    _convolve,
    lambda *given: None,
)
kernel(
    "npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *,"
    " Tensor beta, float scale, Tensor actual_seq_lengths, Tensor ssm_state_indices,"
    " Tensor? num_accepted_tokens=None, Tensor g) -> Tensor",
    linear_attention.decode,
    lambda query, key, value, state, **given: torch.empty_like(value),
)


def _chunk_results(k, w, u, *, initial_state, cu_seqlens, **given):
    count = len(list(linear_attention.chunks(cu_seqlens)))
    at_chunks = u.new_empty(1, u.shape[1], count, *initial_state.shape[2:])
    return at_chunks, torch.empty_like(u), torch.empty_like(initial_state)


_CHUNKS = "int[] cu_seqlens, int[] chunk_indices, int chunk_size, bool transpose_state_layout"
for suffix in ("", "_vllm"):
    kernel(
        f"chunk_gated_delta_rule_fwd_h{suffix}(Tensor k, Tensor w, Tensor u, *, Tensor g,"
        " Tensor? gk, Tensor initial_state, bool output_final_state, bool save_new_value,"
        f" bool use_exp2, {_CHUNKS}) -> (Tensor, Tensor, Tensor)",
        linear_attention.chunk_states,
        _chunk_results,
    )
    kernel(
        f"chunk_fwd_o{suffix}(Tensor q, Tensor k, Tensor v, Tensor h, float scale, *, Tensor g,"
        f" Tensor? g_gamma, {_CHUNKS}) -> Tensor",
        linear_attention.chunk_outputs,
        lambda q, k, v, *rest, **given: torch.empty_like(v),
    )


def _adapted(x, weights, adapters, lengths):
    """Multiplies each row by its adapter's weight. A row of the adapter -1 gives zeros."""
    adapters = (adapters if lengths is None else adapters.repeat_interleave(lengths))[: len(x)]
    chosen = weights.flatten(0, -3)[adapters].float() * (adapters >= 0)[:, None, None]
    return torch.einsum("ti,toi->to", x[: len(adapters)].float(), chosen)


def _shrink(_, x, weights, adapters, *rest):
    *lengths, y, scale = rest
    product = _adapted(x, weights, adapters, *lengths or [None])
    y[: len(product)] = product * scale


def _expand(out, x, weights, adapters, *rest):
    *lengths, y, first, size = rest
    product = _adapted(x, weights, adapters, *lengths or [None])
    y[: len(product), first : first + size] += product
    out.copy_(y)


for name, lengths in (("bgmv", ""), ("sgmv", "Tensor! lengths,")):
    operands = f"Tensor! x, Tensor! weight, Tensor! indices, {lengths} Tensor! y"
    kernel(f"{name}_shrink({operands}, float scale) -> ()", _shrink, lambda *given: None)
    kernel(
        f"{name}_expand({operands}, int slice_offset, int slice_size) -> Tensor",
        _expand,
        lambda *given: torch.empty_like(given[-3]),
    )
