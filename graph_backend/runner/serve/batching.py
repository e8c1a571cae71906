"""Continuous batching: a waiting request joins as soon as a row and its blocks are free."""

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from graph_backend.runner.model.steps import Chunk, Row
from graph_backend.runner.serve.reply import Reply

Call = Generator[Any, None, None]


@dataclass(eq=False)
class Request:
    """`call` is a weak reference to the generator that waits for the reply.

    Python itself closes a generator that raises or is dropped. So a request is cancelled with no
    clean-up code, which an interrupt could cut short.
    """

    reply: Reply
    call: Callable[[], Call | None] = lambda: None
    blocks: list[int] = field(default_factory=list)
    chunk_ends: list[int] = field(default_factory=lambda: [0])  # how far each prefill has come

    @property
    def call_state(self) -> str:
        call = self.call()
        return inspect.GEN_CLOSED if call is None else inspect.getgeneratorstate(call)

    @property
    def has_ended(self) -> bool:
        return self.reply.is_done or self.call_state == inspect.GEN_CLOSED

    @property
    def row(self) -> Row:
        outputs = self.reply.outputs
        return outputs[-1].token, len(self.reply.prompt) + len(outputs) - 1, self.blocks


class Scheduler:
    """A request takes all the blocks that it may need when it joins, so none is ever preempted.

    A block is in use while a running request has it. No second record of that can fall behind.
    """

    def __init__(self, max_rows: int, max_tokens: int, num_blocks: int, block_size: int) -> None:
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()  # any thread may append
        self._max_rows, self._max_tokens = max_rows, max_tokens
        self._num_blocks, self._block_size = num_blocks, block_size

    @property
    def free_blocks(self) -> int:
        return self._num_blocks - sum(len(r.blocks) for r in self.running if not r.has_ended)

    def prefills(self) -> list[tuple[Request, Chunk]]:
        """Returns the prompts for one pass in their order, with the last of them cut to fit."""
        self._admit()
        chunks, room = [], self._max_tokens
        for request in self.running:
            start = request.chunk_ends[-1]
            if tokens := request.reply.prompt[start : start + room]:
                chunks.append((request, Chunk(tokens, start, request.blocks)))
                room -= len(tokens)
        return chunks

    def decodes(self) -> list[Request]:
        self._release()
        return [request for request in self.running if request.reply.outputs]

    def cancel_calls_in_progress(self) -> None:
        """A fork leaves their threads behind. A stream that is between two parts may go on."""
        for request in (*self.running, *self.waiting):
            if request.call_state == inspect.GEN_RUNNING:
                request.call = lambda: None

    def _release(self) -> None:
        self.running = [request for request in self.running if not request.has_ended]

    def _admit(self) -> None:
        self._release()
        while self.waiting and len(self.running) < self._max_rows:
            request = self.waiting[0]
            # An interrupt may have come after it joined, and before it left the queue.
            if not (request.has_ended or request in self.running):
                # The last token is never fed back, so it needs no slot.
                slots = len(request.reply.prompt) + request.reply.max_tokens - 1
                needed = -(-slots // self._block_size)
                taken = [each.blocks for each in self.running]
                if needed > self._num_blocks - sum(map(len, taken)):
                    return
                # The lowest ones, since a CPU's pages cost memory only once they are used.
                used = set(itertools.chain.from_iterable(taken))
                free = itertools.filterfalse(used.__contains__, range(self._num_blocks))
                request.blocks = list(itertools.islice(free, needed))
                self.running.append(request)
            self.waiting.popleft()
