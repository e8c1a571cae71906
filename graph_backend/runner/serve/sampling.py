"""From a batch's logits to its tokens, on the logits' device. The host gets one small copy."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graph_backend.kernels import top_k_top_p
from graph_backend.runner.serve.request import Sampling

Logprobs = dict[int, tuple[float, int]]  # by token, each with its rank
_OVERFLOWED = -1
_LARGEST = 1e30  # an NPU has no float64, and factors past this overflow in float32


class Choice(NamedTuple):
    token: int
    logprobs: Logprobs | None


class Sampler:
    """One request's state, so that a seed gives the same text whatever shares its batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], device: torch.device) -> None:
        self.sampling, self._prompt = sampling, prompt
        self.penalized = set(prompt) if sampling.repetition_penalty != 1 else set()
        self.is_argmax = not (sampling.temperature or self.penalized) and sampling.logprobs is None
        self.generator = torch.Generator(device)
        if sampling.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(sampling.seed % 2**64)
        self._saved: tuple[int, Tensor | None] = -1, None  # a count, and the random state

    def resume(self, count: int, tokens: Iterable[int]) -> None:
        """Goes on from the reply's `count` tokens. A draw that did not join them is taken back."""
        saved_count, state = self._saved
        if count != saved_count:
            self._saved = count, self.generator.get_state() if self.sampling.temperature else None
            return
        if state is not None:
            self.generator.set_state(state)
        if self.penalized:
            self.penalized = {*self._prompt, *tokens}


def sample(samplers: Sequence[Sampler], logits: Tensor) -> list[Choice | None]:
    """Returns a choice for each row, or None where the logits have overflowed."""
    if logits.is_cpu and len(samplers) > 1 and not all(each.is_argmax for each in samplers):
        # One row stays in the processor's cache through all passes over it, and a batch does not.
        return [sample([each], logits[row : row + 1])[0] for row, each in enumerate(samplers)]
    logits = logits.float()
    scores = _with_penalties(samplers, logits)
    tokens = _argmax(scores)
    for (k, p), rows in _random_rows(samplers, logits.shape[1]).items():
        if len(rows) == len(samplers):
            tokens = _draw(samplers, scores, tokens, k, p)
        else:
            index = torch.tensor(rows, device=logits.device)
            own = scores.index_select(0, index), tokens.index_select(0, index)
            tokens.index_copy_(0, index, _draw([samplers[row] for row in rows], *own, k, p))
    choices: list[Choice | None] = []
    for sampler, choice in zip(samplers, _to_host(samplers, tokens, logits), strict=True):
        if sampler.penalized:
            sampler.penalized.add(choice.token)
        choices.append(None if choice.token == _OVERFLOWED else choice)
    return choices


def _with_penalties(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    if not any(each.penalized for each in samplers):
        return logits
    width, scores = logits.shape[1], logits.to(_widest_float(logits), copy=True).flatten()
    places = [np.fromiter(each.penalized, int) + row * width for row, each in enumerate(samplers)]
    factors = [_bounded(each.sampling.repetition_penalty) for each in samplers]
    index = torch.from_numpy(np.concatenate(places)).to(logits.device)
    penalties = torch.from_numpy(np.repeat(factors, list(map(len, places))))
    penalties = penalties.to(scores.dtype).to(logits.device)
    values = scores.index_select(0, index)
    lowered = torch.where(values > 0, values / penalties, values * penalties)
    return scores.index_copy_(0, index, lowered).view_as(logits)


def _argmax(scores: Tensor) -> Tensor:
    """Returns each row's best token, or `_OVERFLOWED` if its score is not finite."""
    if not scores.is_cpu:
        best, tokens = scores.max(1)
        return tokens.masked_fill(~best.isfinite(), _OVERFLOWED)
    # NumPy's argmax takes a tenth of the time of torch's. It too stops at a NaN.
    values = scores.numpy()
    found = values.argmax(1)
    for row, token in enumerate(found.tolist()):
        if not math.isfinite(values[row, token]):
            found[row] = _OVERFLOWED
    return torch.from_numpy(found)


def _random_rows(samplers: Sequence[Sampler], width: int) -> dict[tuple[int, float], list[int]]:
    """Groups the rows that have a temperature by their top_k and top_p."""
    rows = defaultdict(list)
    for row, sampling in enumerate(each.sampling for each in samplers):
        if sampling.temperature:
            rows[sampling.top_k if 0 < sampling.top_k < width else 0, sampling.top_p].append(row)
    return rows


def _draw(samplers: Sequence[Sampler], scores: Tensor, best: Tensor, k: int, p: float) -> Tensor:
    """`best` is from `_argmax`. A row that has overflowed stays so."""
    highest = scores.gather(1, best.clamp(min=0)[:, None])
    scores = scores.to(_widest_float(scores), copy=True)
    temperatures = scores.new_tensor([[_bounded(each.sampling.temperature)] for each in samplers])
    scores.sub_(highest.to(scores.dtype)).div_(temperatures)
    if scores.is_cpu and p < 1:
        # Only the nucleus of a CPU's one row takes random numbers, so its seeds keep their tokens.
        ranked, tokens = top_k_top_p(scores, k, 1.0)[0].sort(descending=True)
        size = max(int((ranked.cumsum(0).sub_(ranked) < p).count_nonzero()), 1)
        drawn = tokens[_race(samplers, ranked[None, :size])]
    else:
        drawn = _race(samplers, top_k_top_p(scores, k, p))
    return torch.where(best == _OVERFLOWED, best, drawn)


def _race(samplers: Sequence[Sampler], probabilities: Tensor) -> Tensor:
    """Races exponential clocks, as vLLM does. `torch.multinomial` would wait for the device."""
    times = torch.empty_like(probabilities)
    for row, sampler in zip(times, samplers, strict=True):
        row.exponential_(generator=sampler.generator)
    return _argmax(probabilities.div_(times.clamp_(min=1 / _LARGEST)))


def _to_host(samplers: Sequence[Sampler], tokens: Tensor, logits: Tensor) -> list[Choice]:
    """Fetches the tokens, and the logprobs that were asked for, in one copy."""
    width = logits.shape[1]
    counts = {
        row: width if count < 0 else min(count, width)
        for row, each in enumerate(samplers)
        if (count := each.sampling.logprobs) is not None
    }
    if not counts:
        return [Choice(token, None) for token in tokens.tolist()]
    chosen = tokens
    if len(counts) < len(samplers):
        index = torch.tensor(list(counts), device=logits.device)
        logits, chosen = logits.index_select(0, index), tokens.index_select(0, index)
    logprobs = logits.log_softmax(1)
    own = logprobs.gather(1, chosen.clamp(min=0)[:, None])
    # float32 holds each rank and each token's number exactly.
    ranks = (logprobs > own).sum(1, keepdim=True, dtype=torch.float32) + 1
    values, likeliest = logprobs.topk(most := max(*counts.values(), 1))
    table = torch.cat([own, ranks, likeliest.float(), values], 1)
    numbers = iter(torch.cat([tokens.float(), table.flatten()]).tolist())
    choices = [Choice(int(token), None) for token in itertools.islice(numbers, len(tokens))]
    for row, count in counts.items():
        logprob, rank, *best = itertools.islice(numbers, 2 + 2 * most)
        found = {choices[row].token: (logprob, int(rank))}
        found |= {int(best[at]): (best[most + at], at + 1) for at in range(count)}
        choices[row] = Choice(choices[row].token, found)
    return choices


def _widest_float(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.is_cpu else torch.float32


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / _LARGEST), _LARGEST)
