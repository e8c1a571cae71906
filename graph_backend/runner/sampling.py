"""From logits to a token."""

import math
from collections.abc import Sequence

import torch

from graph_backend._errors import ModelError
from graph_backend.runner.request import Sampling


class Sampler:
    """One for each request, so that a seed gives the same text whatever shares its batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    def __call__(self, logits: torch.Tensor) -> int:
        if not self._seen:
            return self._choose(logits)
        token = self._choose(self._penalized(logits))
        self._seen.add(token)
        return token

    def _penalized(self, logits: torch.Tensor) -> torch.Tensor:
        penalty, seen = self._sampling.repetition_penalty, torch.tensor(list(self._seen))
        values = logits[seen].double()
        lowered = torch.where(values > 0, values / penalty, values * penalty)
        return logits.double().index_put((seen,), lowered)

    def _choose(self, logits: torch.Tensor) -> int:
        sampling = self._sampling
        # NumPy's argmax takes a tenth of the time of torch's. It too stops at a NaN.
        values = (logits.float() if logits.itemsize < 4 else logits).numpy()
        token = int(values.argmax())
        best = float(values[token])
        if not math.isfinite(best):
            raise ModelError("the model's logits overflowed; use a wider dtype")
        if sampling.temperature == 0:
            return token
        scaled = (logits.double() - best) / sampling.temperature
        if 0 < sampling.top_k < len(logits):
            scaled.masked_fill_(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
        probabilities = scaled.softmax(dim=0)
        if sampling.top_p == 1:
            return int(torch.multinomial(probabilities, 1, generator=self._generator))
        ranked, tokens = probabilities.sort(descending=True)
        nucleus = ranked[ranked.cumsum(dim=0) - ranked < sampling.top_p]
        return int(tokens[torch.multinomial(nucleus, 1, generator=self._generator)])


def top_logprobs(logits: torch.Tensor, chosen: int, count: int) -> dict[int, tuple[float, int]]:
    """The chosen token and the likeliest ones, each with its log probability and its rank."""
    logprobs = logits.float().log_softmax(dim=0)
    values, tokens = logprobs.topk(len(logits) if count < 0 else min(count, len(logits)))
    found = {chosen: (float(logprobs[chosen]), int((logprobs > logprobs[chosen]).sum()) + 1)}
    for rank, (token, value) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True), 1):
        found[token] = value, rank
    return found
