"""From logits to a token."""

import torch

from graph_backend._errors import ModelError
from graph_backend.runner.request import Sampling


class Sampler:
    """One for each request, so that a seed gives the same text whatever shares its batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    def __call__(self, logits: torch.Tensor) -> int:
        best, token = logits.max(dim=0)
        if not best.isfinite():
            raise ModelError(f"the model's logits overflowed in {logits.dtype}; use a wider dtype")
        if self._sampling.temperature == 0:
            return int(token)
        scaled = (logits.double() - best) / self._sampling.temperature
        probabilities = scaled.softmax(dim=0)
        if self._sampling.top_p == 1:
            return int(torch.multinomial(probabilities, 1, generator=self._generator))
        ranked, tokens = probabilities.sort(descending=True)
        nucleus = ranked[ranked.cumsum(dim=0) - ranked < self._sampling.top_p]
        return int(tokens[torch.multinomial(nucleus, 1, generator=self._generator)])
