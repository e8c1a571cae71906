"""Continuous batching: a waiting request joins as soon as a row and its blocks are free."""

from collections import deque
from dataclasses import dataclass, field

from graph_backend.runner.reply import Reply
from graph_backend.runner.steps import Chunk, Row


@dataclass
class Request:
    reply: Reply
    blocks: list[int] = field(default_factory=list)
    prefilled: int = 0  # tokens of the prompt
    is_abandoned: bool = False

    @property
    def row(self) -> Row:
        tokens = self.reply.tokens
        return tokens[-1], len(self.reply.prompt) + len(tokens) - 1, self.blocks


class Scheduler:
    """A request takes all the blocks that it may need when it joins, so none is ever preempted."""

    def __init__(self, max_rows: int, max_tokens: int, num_blocks: int, block_size: int) -> None:
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()  # any thread may append
        self._max_rows, self._max_tokens = max_rows, max_tokens
        self._num_blocks, self._block_size = num_blocks, block_size
        self._used: set[int] = set()

    @property
    def free_blocks(self) -> int:
        self._release()
        return self._num_blocks - len(self._used)

    def prefills(self) -> list[tuple[Request, Chunk]]:
        """For one pass: the prompts in their order, and the last of them cut to fit."""
        self._admit()
        chunks, room = [], self._max_tokens
        for request in self.running:
            start = request.prefilled
            if tokens := request.reply.prompt[start : start + room]:
                chunks.append((request, Chunk(tokens, start, request.blocks)))
                room -= len(tokens)
        return chunks

    def decodes(self) -> list[Request]:
        self._release()
        return [request for request in self.running if request.reply.tokens]

    def _release(self) -> None:
        ended = [each for each in self.running if each.reply.is_done or each.is_abandoned]
        if ended:
            self.running = [each for each in self.running if all(each is not e for e in ended)]
            self._used = {block for request in self.running for block in request.blocks}

    def _admit(self) -> None:
        self._release()
        while self.waiting and len(self.running) < self._max_rows:
            request = self.waiting[0]
            # The last token is never fed back, so it needs no slot.
            slots = len(request.reply.prompt) + request.reply.max_tokens - 1
            needed = -(-slots // self._block_size)
            if not request.is_abandoned:
                if needed > self._num_blocks - len(self._used):
                    return
                # The lowest ones, since a CPU's pages cost memory only once they are used.
                free = (block for block in range(self._num_blocks) if block not in self._used)
                request.blocks = [next(free) for _ in range(needed)]
                self._used.update(request.blocks)
                self.running.append(request)
            self.waiting.popleft()
