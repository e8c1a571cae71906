"""Sampling a whole batch where its logits are. The host gets one small copy for each step."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from graph_backend.kernels import top_k_top_p
from graph_backend.runner.serve.sampling import Choice, Logprobs, Sampler

_OVERFLOWED = -1
_LARGEST = 1e30  # a device has no float64, and factors past this overflow in float32


def sample(samplers: Sequence[Sampler], logits: Tensor) -> list[Choice | None]:
    """None for a row whose logits have overflowed."""
    logits = logits.float()
    scores = _penalized(samplers, logits)
    best, tokens = scores.max(1)
    for (k, p), rows in _random_rows(samplers, logits.shape[1]).items():
        index = torch.tensor(rows, device=logits.device)
        shifted = scores.index_select(0, index) - best.index_select(0, index)[:, None]
        tokens.index_copy_(0, index, _drawn([samplers[row] for row in rows], shifted, k, p))
    counts = {row: each.sampling.logprobs for row, each in enumerate(samplers)}
    wanted = {row: count for row, count in counts.items() if count is not None}
    chosen = tokens.masked_fill(~best.isfinite(), _OVERFLOWED)
    if wanted:
        listed, logprobs = _with_logprobs(chosen, logits, wanted)
    else:
        listed, logprobs = chosen.tolist(), {}
    choices: list[Choice | None] = []
    for row, (sampler, token) in enumerate(zip(samplers, listed, strict=True)):
        sampler.note(token)
        choices.append(None if token == _OVERFLOWED else Choice(token, logprobs.get(row)))
    return choices


def _penalized(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    if not any(each.seen for each in samplers):
        return logits
    width = logits.shape[1]
    places = [row * width + token for row, each in enumerate(samplers) for token in each.seen]
    factors = [_bounded(each.sampling.repetition_penalty) for each in samplers for _ in each.seen]
    index, penalties = torch.tensor(places, device=logits.device), logits.new_tensor(factors)
    values = logits.flatten().index_select(0, index)
    lowered = torch.where(values > 0, values / penalties, values * penalties)
    return logits.flatten().index_copy(0, index, lowered).view_as(logits)


def _random_rows(samplers: Sequence[Sampler], width: int) -> dict[tuple[int, float], list[int]]:
    """By their top_k and top_p."""
    rows = defaultdict(list)
    for row, sampling in enumerate(each.sampling for each in samplers):
        if sampling.temperature:
            rows[sampling.top_k if 0 < sampling.top_k < width else 0, sampling.top_p].append(row)
    return rows


def _drawn(samplers: Sequence[Sampler], scores: Tensor, k: int, p: float) -> Tensor:
    temperatures = scores.new_tensor([_bounded(each.sampling.temperature) for each in samplers])
    probabilities: Tensor = top_k_top_p(scores / temperatures[:, None], k, p)
    # A race of exponential clocks, as in vLLM: torch.multinomial would wait for the device.
    times = torch.empty_like(probabilities)
    for row, sampler in zip(times, samplers, strict=True):
        row.exponential_(generator=sampler.generator)
    return (probabilities / times.clamp_(min=1 / _LARGEST)).argmax(1)


def _with_logprobs(
    tokens: Tensor, logits: Tensor, counts: dict[int, int]
) -> tuple[list[int], dict[int, Logprobs]]:
    """All tokens, and the logprobs of the rows in `counts`."""
    width, index = logits.shape[1], torch.tensor(list(counts), device=logits.device)
    counts = {row: width if count < 0 else min(count, width) for row, count in counts.items()}
    logprobs = logits.index_select(0, index).log_softmax(1)
    own = logprobs.gather(1, tokens.index_select(0, index).clamp(min=0)[:, None])
    ranks = (logprobs > own).sum(1, keepdim=True) + 1
    values, likeliest = logprobs.topk(most := max(*counts.values(), 1))
    # float32 holds each token's number exactly.
    table = torch.cat([own, ranks.float(), likeliest.float(), values], 1)
    numbers = iter(torch.cat([tokens.float(), table.flatten()]).tolist())
    listed = [int(token) for token in itertools.islice(numbers, len(tokens))]
    found = {}
    for row, count in counts.items():
        logprob, rank, *best = itertools.islice(numbers, 2 + 2 * most)
        found[row] = {listed[row]: (logprob, int(rank))}
        found[row] |= {int(best[at]): (best[most + at], at + 1) for at in range(count)}
    return listed, found


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / _LARGEST), _LARGEST)
