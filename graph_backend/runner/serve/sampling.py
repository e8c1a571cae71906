"""From logits to a token, on a CPU. `device_sampling.py` has the same for an NPU."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from graph_backend.devices import CPU
from graph_backend.runner.serve.request import Sampling

Logprobs = dict[int, tuple[float, int]]  # by token, each with its rank


class Choice(NamedTuple):
    token: int
    logprobs: Logprobs | None


class Sampler:
    """One for each request, so that a seed gives the same text whatever shares its batch."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], device: torch.device = CPU
    ) -> None:
        self.sampling, self._prompt = sampling, prompt
        self.seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self.generator = torch.Generator(device)
        if sampling.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(sampling.seed % 2**64)
        self._saved: tuple[int, torch.Tensor | None] = -1, None  # a count, and the random state

    def resume(self, count: int, tokens: Iterable[int]) -> None:
        """Go on from the reply's `count` tokens. A draw that did not join them is taken back."""
        saved_count, state = self._saved
        if count != saved_count:
            self._saved = count, self.generator.get_state() if self.sampling.temperature else None
            return
        if state is not None:
            self.generator.set_state(state)
        if self.seen:
            self.seen = {*self._prompt, *tokens}

    def __call__(self, logits: torch.Tensor) -> Choice | None:
        """None if the logits have overflowed."""
        token = self._choose(self._penalized(logits) if self.seen else logits)
        if token is None:
            return None
        self.note(token)
        count = self.sampling.logprobs
        return Choice(token, None if count is None else _top_logprobs(logits, token, count))

    def note(self, token: int) -> None:
        if self.seen:
            self.seen.add(token)

    def _penalized(self, logits: torch.Tensor) -> torch.Tensor:
        penalty, seen = self.sampling.repetition_penalty, torch.tensor(list(self.seen))
        values = logits[seen].double()
        lowered = torch.where(values > 0, values / penalty, values * penalty)
        return logits.double().index_put((seen,), lowered)

    def _choose(self, logits: torch.Tensor) -> int | None:
        sampling = self.sampling
        # NumPy's argmax takes a tenth of the time of torch's. It too stops at a NaN.
        values = (logits.float() if logits.itemsize < 4 else logits).numpy()
        token = int(values.argmax())
        best = float(values[token])
        if not math.isfinite(best):
            return None
        if sampling.temperature == 0:
            return token
        scaled = (logits.double() - best) / sampling.temperature
        if 0 < sampling.top_k < len(logits):
            scaled.masked_fill_(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
        probabilities = scaled.softmax(dim=0)
        if sampling.top_p == 1:
            return int(torch.multinomial(probabilities, 1, generator=self.generator))
        ranked, tokens = probabilities.sort(descending=True)
        nucleus = ranked[ranked.cumsum(dim=0) - ranked < sampling.top_p]
        return int(tokens[torch.multinomial(nucleus, 1, generator=self.generator)])


def _top_logprobs(logits: torch.Tensor, chosen: int, count: int) -> Logprobs:
    """The chosen token and the likeliest ones, each with its log probability and its rank."""
    logprobs = logits.float().log_softmax(dim=0)
    values, tokens = logprobs.topk(len(logits) if count < 0 else min(count, len(logits)))
    found = {chosen: (float(logprobs[chosen]), int((logprobs > logprobs[chosen]).sum()) + 1)}
    for rank, (token, value) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True), 1):
        found[token] = value, rank
    return found
