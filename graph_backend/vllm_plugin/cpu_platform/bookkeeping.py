"""The few native helpers of vLLM's CPU runner, in Python: a build without a device has none.

`requests` maps each row of a step to its request's place in the runner's tables, and `starts` gives
where each row's tokens begin. There is no speculation, so a row samples at most one token.
"""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor

from graph_backend.vllm_plugin import compat


def install() -> None:
    for name, helper in globals().items():
        if name.endswith("_cpu"):
            compat.set_cpu_op(name, helper)


def _rows(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = starts.tolist()
    return zip(requests.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(
    tables: Tensor, output: Tensor, requests: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    to, source, counts = output.numpy(), tables.numpy(), num_blocks.numpy()
    for row, request in enumerate(requests.tolist()):
        to[row, : counts[request]] = source[request, : counts[request]]


def compute_slot_mapping_cpu(
    tables: Tensor,
    slot_mapping: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    is_enabled: bool,
    padding: int,
) -> None:
    slots, blocks, at = slot_mapping.fill_(padding).numpy(), tables.numpy(), positions.numpy()
    for request, start, end in _rows(requests, starts) if is_enabled else ():
        block, offset = divmod(at[start:end], block_size)
        slots[start:end] = blocks[request, block].astype("int64") * block_size + offset


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    requests: Tensor,
    starts: Tensor,
    all_tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """`next_tokens` is for speculation."""
    for request, start, end in _rows(requests, starts):
        if (done := int(computed[request])) < prefill_lengths[request]:
            input_ids[start:end] = all_tokens[request, done : done + end - start]


def get_prompt_logprobs_token_ids_cpu(
    tokens: int, starts: Tensor, requests: Tensor, computed: Tensor, all_tokens: Tensor
) -> Tensor:
    following = torch.zeros(tokens, dtype=torch.int64)
    for request, start, end in _rows(requests, starts):
        known = all_tokens[request, int(computed[request]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    at, lengths, done = positions.numpy(), seq_lens.zero_().numpy(), computed.tolist()
    for row, (request, start, end) in enumerate(_rows(requests, starts)):
        lengths[row] = done[request] + end - start
        at[start:end] = range(done[request], lengths[row])


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lengths: Tensor,
    *for_speculation: Any,
) -> Tensor:
    """Feeds each decoding row its last token. Returns the place of each row's logits."""
    ids, last, prefills = input_ids.numpy(), last_sampled.numpy(), prefill_lengths.numpy()
    for (request, _, end), length in zip(_rows(requests, starts), seq_lens.tolist(), strict=True):
        if length > prefills[request]:
            ids[end - 1] = last[request, 0]
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor,
    all_tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    done, totals = computed.numpy(), total_lengths.numpy()
    results = zip(sampled[:, 0].tolist(), num_sampled.tolist(), strict=True)
    for (request, start, end), (token, count) in zip(_rows(requests, starts), results, strict=True):
        done[request] += end - start
        if count:
            last_sampled.numpy()[request] = token
            # The token that fills max_model_len has no place, and is never read.
            all_tokens.numpy()[request, totals[request] : totals[request] + 1] = token
            totals[request] += 1
            if token_counts is not None:
                token_counts[request, token] += 1


def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *unused: bool,
) -> Tensor:
    """Noise depends on the seed and the position alone, so a preempted request repeats itself."""
    tokens = torch.from_numpy(logits.float().numpy().argmax(-1))
    for row, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            seed = xxhash.xxh3_64_intdigest(f"{int(seeds[request])} {int(positions[row])}".encode())
            generator = torch.Generator().manual_seed(seed)
            noise = torch.empty(logits.shape[1], dtype=torch.float64).exponential_(
                generator=generator
            )
            scores = logits[row].double() / (temperature if apply_temperature else 1)
            tokens[row] = (scores - noise.log()).argmax()
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    num_stops: Tensor,
    may_stop_early: Tensor,
    stops: Tensor,
    *unused: bool,
) -> None:
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=False):
        if count := int(num_allowed[request]):
            kept = row[chosen := allowed[request, :count].long()]
            row.fill_(-torch.inf)[chosen] = kept
        count = int(num_biased[request])
        row[biased[request, :count].long()] += biases[request, :count]
        if position + 1 < min_lengths[request]:
            kept = row[chosen := stops[request, : int(num_stops[request])].long()]
            row[chosen] = -torch.inf
            if may_stop_early[request] and row.max() == -torch.inf:  # a grammar allows nothing else
                row[chosen] = kept
