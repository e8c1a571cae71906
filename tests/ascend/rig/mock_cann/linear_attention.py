"""Kernels for the gated delta rule and its convolution. They write their results into `out`."""

import itertools

import torch

from mock_cann.limits import require

CHUNK = 64


def convolve(out, x, weight, bias, states, starts, slots, has_state, is_activated):
    """`weight` is [width, channels], and each slot of `states` has the rows before a sequence's."""
    kept = len(weight) - 1
    require(states.shape[1:] == (kept, x.shape[1]), "a state of all channels, for each slot")
    for row, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start < end and (slot := int(slots[row].flatten()[0])) > 0:  # the others are padding
            is_continued = has_state is None or has_state[row]
            before = states[slot] if is_continued else torch.zeros_like(states[slot])
            rows = torch.cat([before.float(), x[start:end].float()])
            total = (rows.unfold(0, len(weight), 1) * weight.T.float()).sum(-1)
            total = total if bias is None else total + bias
            out[start:end] = torch.nn.functional.silu(total) if is_activated else total
            states[slot] = rows[-kept:]


def recur(out, query, key, value, state, g, beta, scale):
    """Runs one sequence, token by token. `state` is [heads, value's size, key's size]."""
    query, key = (x.float().repeat_interleave(len(state) // x.shape[1], 1) for x in (query, key))
    now = state.float()
    for at in range(len(value)):
        now = now * g[at, :, None, None].exp()
        change = (value[at] - torch.einsum("hvk,hk->hv", now, key[at])) * beta[at, :, None]
        now = now + change[..., None] * key[at, :, None]
        out[at] = torch.einsum("hvk,hk->hv", now, query[at]) * scale
    state.copy_(now)


def decode(out, query, key, value, states, **given):
    """The first of the lengths is where the first sequence starts."""
    require(given.get("num_accepted_tokens") is None, "in the mock, no speculation")
    out.zero_()
    for start, end in itertools.pairwise(given["actual_seq_lengths"].cumsum(0).tolist()):
        if start < end and (slot := int(given["ssm_state_indices"][start])) >= 0:
            rows = [each[start:end] for each in (out, query, key, value, given["g"], given["beta"])]
            recur(*rows[:4], states[slot], *rows[4:], given["scale"])


def chunks(starts):
    """Yields each chunk's sequence, and its tokens."""
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        yield from ((row, slice(at, min(at + CHUNK, end))) for at in range(start, end, CHUNK))


def chunk_states(outs, k, w, u, *, g, initial_state, cu_seqlens, **given):
    """Heads come first here, and a state is [heads, key's size, value's size]."""
    (at_chunks, values, final), k = outs, k.repeat_interleave(u.shape[1] // k.shape[1], 1)
    final.copy_(initial_state)
    for number, (row, rows) in enumerate(chunks(cu_seqlens)):
        at_chunks[0, :, number] = state = final[row].float()
        values[0, :, rows] = new = u[0, :, rows].float() - w[0, :, rows].float() @ state
        decay = g[0, :, rows, None]
        added = k[0, :, rows].float().mT @ (new * (decay[:, -1:] - decay).exp())
        final[row] = state * decay[:, -1:].exp() + added


def chunk_outputs(out, q, k, v, at_chunks, scale, *, g, cu_seqlens, **given):
    q, k = (x[0].float().repeat_interleave(v.shape[1] // x.shape[1], 0) for x in (q, k))
    for number, (_, rows) in enumerate(chunks(cu_seqlens)):
        decay = g[0, :, rows, None]
        scores = q[:, rows] @ k[:, rows].mT * (decay - decay.mT).tril().exp().tril()
        earlier = q[:, rows] @ at_chunks[0, :, number].float() * decay.exp()
        out[0, :, rows] = (earlier + scores @ v[0, :, rows].float()) * scale
