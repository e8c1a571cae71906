"""The serving loop. It has no thread: each caller runs steps, for all, until its own are done."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from graph_backend import devices
from graph_backend._counters import count
from graph_backend._log import tell
from graph_backend.devices.base import Device
from graph_backend.runner import device_sampling
from graph_backend.runner.batching import Request, Scheduler
from graph_backend.runner.reply import Reply
from graph_backend.runner.request import Completion
from graph_backend.runner.steps import Chunk, Steps
from graph_backend.settings import from_variable

Forward = Callable[..., torch.Tensor]
_PATIENCE = 0.005  # seconds, after which a caller looks whether another has done its work


class Serving:
    """`prefill` and `decode` are `steps` itself, until graphs take their place."""

    def __init__(self, steps: Steps, scheduler: Scheduler, device: Device) -> None:
        self.prefill: Forward = steps
        self.decode: Forward = steps
        self.prefill_counts = {"graph": 0, "eager": 0}
        self.step_counts = {"graph": 0, "eager": 0}
        self.scheduler = scheduler
        self._steps, self._device = steps, device
        self._lock = threading.Lock()
        self._observing = from_variable("log_step_times")

    def generate(self, replies: Sequence[Reply]) -> list[Completion]:
        with self._submitted(replies):
            completions = []
            for reply in replies:
                while not reply.is_done:
                    self._step(reply)
                completions.append(reply.completion())
            return completions

    def stream(self, reply: Reply) -> Iterator[Completion]:
        def steps() -> Iterator[None]:
            while not reply.is_done:
                self._step(reply)
                yield

        with self._submitted([reply]):
            yield from reply.parts(steps())

    @contextlib.contextmanager
    def _submitted(self, replies: Sequence[Reply]) -> Iterator[None]:
        requests = [Request(reply) for reply in replies]
        try:
            self.scheduler.waiting.extend(requests)
            yield
        finally:
            # Only marked: the garbage collector may close a stream in the middle of a step.
            for request in requests:
                request.is_abandoned = True

    def _step(self, own: Reply) -> None:
        """One prefill pass and one decode step, so that a long prompt holds up no running reply."""
        if not self._lock.acquire(timeout=_PATIENCE):
            return
        try:
            with torch.no_grad(), devices.selected(self._device.torch_device):
                had_tokens = bool(own.tokens)
                if not own.is_done and (chunks := self.scheduler.prefills()):
                    self._prefill_pass(chunks)
                # A first token is handed over at once.
                if had_tokens == bool(own.tokens) and (running := self.scheduler.decodes()):
                    self._decode_step(running)
        finally:
            self._lock.release()

    def _prefill_pass(self, chunks: Sequence[tuple[Request, Chunk]]) -> None:
        logits = self.prefill(*self._steps.prefill_inputs([chunk for _, chunk in chunks]))
        # Only the last prompt can have been cut.
        if whole := [each.reply for each, chunk in chunks if chunk.end == len(each.reply.prompt)]:
            _advance(whole, logits[: len(whole)])
        for request, chunk in chunks:
            request.prefilled = chunk.end
        self._count(self.prefill_counts, self.prefill)

    def _decode_step(self, running: Sequence[Request]) -> None:
        times = [self._now()]
        inputs = self._steps.decode_inputs([request.row for request in running])
        times.append(self._now())
        logits = self.decode(*inputs)
        times.append(self._now())
        _advance([request.reply for request in running], logits)
        if self._observing:
            prepare, forward, sample = (b - a for a, b in itertools.pairwise([*times, self._now()]))
            tell(
                f"decode step of {len(running)}: prepare {prepare:.2f} ms, "
                f"forward {forward:.2f} ms, sample {sample:.2f} ms"
            )
        self._count(self.step_counts, self.decode)

    def _count(self, counts: dict[str, int], forward: Forward) -> None:
        counts["eager" if forward is self._steps else "graph"] += 1
        if forward is self._steps:
            count("eager_calls")

    def _now(self) -> float:
        if self._observing:
            self._device.synchronize()
        return time.perf_counter() * 1000


def _advance(replies: Sequence[Reply], logits: torch.Tensor) -> None:
    samplers = [reply.sampler for reply in replies]
    if logits.is_cpu:
        choices = [sampler(row) for sampler, row in zip(samplers, logits, strict=True)]
    else:
        choices = device_sampling.sample(samplers, logits)
    for reply, choice in zip(replies, choices, strict=True):
        reply.advance(choice)
