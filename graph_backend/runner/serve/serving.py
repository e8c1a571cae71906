"""The serving loop. It has no thread: each caller runs steps, for all, until its own are done.

A step happens whole or not at all. It computes first, and `_commit` then adds all its results at
once. Before that, it has only written KV slots that the next try writes again, and drawn random
numbers that `Sampler.resume` takes back.
"""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from graph_backend import devices
from graph_backend._counters import count
from graph_backend._errors import GraphError
from graph_backend._log import tell
from graph_backend.devices import openmp
from graph_backend.devices.base import Device
from graph_backend.runner.model.steps import Chunk, Steps
from graph_backend.runner.serve import sampling
from graph_backend.runner.serve.batching import Call, Request, Scheduler
from graph_backend.runner.serve.reply import Reply
from graph_backend.runner.serve.request import Completion
from graph_backend.settings import from_variable

Forward = Callable[..., torch.Tensor]
Additions = list[tuple[list[Any], Any]]  # each list, with what is to be appended to it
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
        self._lock: Any = threading.RLock()  # unlike a plain lock, it knows its owner
        self._observing = from_variable("log_step_times")
        _servings.add(self)
        openmp.make_forks_safe()

    def generate(self, replies: Sequence[Reply]) -> list[Completion]:
        requests = list(map(Request, replies))

        def call() -> Generator[Completion, None, None]:
            self.scheduler.waiting.extend(requests)
            for reply in replies:
                while not reply.is_done:
                    self._take_turn(reply)
                yield reply.completion()

        return list(_owning(requests, call()))

    def stream(self, reply: Reply) -> Iterator[Completion]:
        request = Request(reply)

        def steps() -> Iterator[None]:
            self.scheduler.waiting.append(request)
            while not reply.is_done:
                self._take_turn(reply)
                yield

        return _owning([request], reply.parts(steps()))

    def after_fork(self) -> None:
        """Another thread may have been in a step. To the child, that step was interrupted."""
        self._lock = threading.RLock()
        self.scheduler.cancel_calls_in_progress()

    def _take_turn(self, own: Reply) -> None:
        lock, had_grad = self._lock, torch.is_grad_enabled()
        if lock._is_owned():
            raise GraphError(
                "the runner was called in the middle of its own step, as by a signal handler; "
                "call it after the first call has returned"
            )
        try:
            try:
                if lock.acquire(timeout=_PATIENCE):
                    with torch.no_grad(), devices.selected(self._device.torch_device):
                        self._step(own)
            finally:
                if lock._is_owned():
                    lock.release()
        except BaseException:
            # The clean-up above may be what was interrupted. Python handles signals only at calls
            # and loops, so none must come before this release.
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass  # this thread does not hold it
            torch.set_grad_enabled(had_grad)
            raise

    def _step(self, own: Reply) -> None:
        """Runs one prefill pass and one decode step, so that a long prompt holds up no reply."""
        had_tokens = bool(own.outputs)
        if not own.is_done and (chunks := self.scheduler.prefills()):
            self._prefill_pass(chunks)
        # A first token is handed over at once.
        if had_tokens == bool(own.outputs) and (running := self.scheduler.decodes()):
            self._decode_step(running)

    def _prefill_pass(self, chunks: Sequence[tuple[Request, Chunk]]) -> None:
        logits = self.prefill(*self._steps.prefill_inputs([chunk for _, chunk in chunks]))
        additions: Additions = [(request.chunk_ends, chunk.end) for request, chunk in chunks]
        # Only the last prompt can have been cut.
        if whole := [each.reply for each, chunk in chunks if chunk.end == len(each.reply.prompt)]:
            additions += _sample(whole, logits[: len(whole)])
        _commit(additions)
        self._count(self.prefill_counts, self.prefill)

    def _decode_step(self, running: Sequence[Request]) -> None:
        times = [self._now()]
        inputs = self._steps.decode_inputs([request.row for request in running])
        times.append(self._now())
        logits = self.decode(*inputs)
        times.append(self._now())
        _commit(_sample([request.reply for request in running], logits))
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


def _owning(requests: Sequence[Request], call: Call) -> Call:
    for request in requests:
        request.call = weakref.ref(call)
    return call


def _sample(replies: Sequence[Reply], logits: torch.Tensor) -> Additions:
    for reply in replies:
        reply.sampler.resume(len(reply.outputs), (each.token for each in reply.outputs))
    choices = sampling.sample([reply.sampler for reply in replies], logits)
    pairs = zip(replies, choices, strict=True)
    return [(reply.outputs, reply.next_output(choice)) for reply, choice in pairs]


def _commit(additions: Additions) -> None:
    """This is one call into C, so no signal handler and no other thread can run inside it."""
    list(itertools.starmap(list.append, additions))


def _after_fork() -> None:
    for serving in _servings:
        serving.after_fork()


_servings: weakref.WeakSet[Serving] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
