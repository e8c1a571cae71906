"""Continuous batching: a waiting request joins as soon as a row and its blocks are free."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from graph_backend.runner.steps import Row


@dataclass
class Request:
    prompt: Sequence[int]
    max_tokens: int
    sample: Callable[[torch.Tensor], int]
    stop_tokens: Collection[int]
    output: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)

    @property
    def has_stopped(self) -> bool:
        return self.output[-1] in self.stop_tokens

    @property
    def row(self) -> Row:
        return self.output[-1], len(self.prompt) + len(self.output) - 1, self.blocks


class Batch:
    """A request takes all the blocks that it may need when it joins, so none is ever preempted."""

    def __init__(
        self, requests: Sequence[Request], max_rows: int, num_blocks: int, block_size: int
    ) -> None:
        self.running: list[Request] = []
        self.waiting = deque(requests)
        self._max_rows, self._block_size = max_rows, block_size
        self._free = list(reversed(range(num_blocks)))

    def admit(self) -> Request | None:
        if not self.waiting or len(self.running) == self._max_rows:
            return None
        # The last token is never fed back, so it needs no slot.
        slots = len(self.waiting[0].prompt) + self.waiting[0].max_tokens - 1
        if (needed := -(-slots // self._block_size)) > len(self._free):
            return None
        request = self.waiting.popleft()
        request.blocks = [self._free.pop() for _ in range(needed)]
        self.running.append(request)
        return request

    def advance(self, request: Request, logits: torch.Tensor) -> None:
        request.output.append(request.sample(logits))
        if request.has_stopped or len(request.output) == request.max_tokens:
            self.running = [other for other in self.running if other is not request]
            self._free += reversed(request.blocks)
