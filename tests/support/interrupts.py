"""Raising at each line of one caller's call in turn, while others share its runner."""

import contextlib
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import torch

import graph_backend
from support.models import token_prompts

PACKAGE = Path(graph_backend.__file__).parent
# With these, a prompt is cut, and one request waits for a row.
LIMITS = {"batch_sizes": [3], "max_num_batched_tokens": 8, "max_model_len": 32}
OPEN, QUEUED, OWN, LATE = token_prompts(3, 10, 4, 2)
SEEDED = {"temperature": 3, "seed": 1, "repetition_penalty": 3, "logprobs": 1, "stop": "never"}


class Raising:
    """Raises `error` at the line with this number, of all that the thread runs in `folders`."""

    def __init__(self, folders, number=None, error=None):
        self._folders = tuple(str(PACKAGE / folder) for folder in folders)
        self._number, self._error = number, error
        self.lines = []

    def __enter__(self):
        self._before = sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._before)
        # It is kept, with its frames, as a notebook keeps the last one.
        self.raised = error
        return kind is not None and kind is self._error

    def _trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(self._folders):
            return None
        if event == "line":
            if len(self.lines) == self._number:
                raise self._error
            self.lines.append((frame.f_code, frame.f_lineno, frame.f_back.f_lineno))
        return self._trace


def in_thread(function):
    """A daemon, so that a hang fails the test and lets the process end."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def paused_at(name, function):
    """Runs `function` in a thread up to its first call of `name`. What is returned finishes it."""
    arrived, go_on = threading.Event(), threading.Event()

    def pause(frame, event, argument):
        if frame.f_code.co_name == name:
            sys.settrace(None)
            arrived.set()
            go_on.wait()

    future = in_thread(lambda: sys.settrace(pause) or function())
    assert arrived.wait(60)
    return lambda: go_on.set() or future.result(60)


def content(parts):
    """Without the values of logprobs, whose rounding depends on the batch."""
    parts = list(parts)
    tokens = [token for part in parts for token in part.token_ids]
    places = [list(place) for part in parts for place in part.logprobs or ()]
    return tokens, "".join(part.text for part in parts), places, parts[-1].finish_reason


def generating(runner):
    runner.generate([OWN, LATE], [2, 1], temperature=1, ignore_eos=True)


def streaming(runner):
    with contextlib.closing(runner.stream(OWN, 9, **SEEDED)) as stream:
        next(stream)
        next(stream)


def others_replies(runner, call, raising):
    """One other caller has a stream open, and one has a prompt in the queue."""
    stream = runner.stream(OPEN, 5, **SEEDED)
    first = next(stream)
    finish = paused_at("_take_turn", lambda: runner.generate([QUEUED], 3, **SEEDED))
    with raising:
        call(runner)
    return content(finish()), content([first, *stream])


def assert_no_line_harms_others(runner, call, error, folders):
    """At the first and the last time that each line is reached from each of its callers."""
    scheduler, random_state = runner._engine.serving.scheduler, torch.get_rng_state()
    blocks = scheduler.free_blocks
    expected = others_replies(runner, lambda _: None, contextlib.nullcontext())
    assert others_replies(runner, call, Raising(folders)) == expected  # first calls do more
    others_replies(runner, call, seen := Raising(folders))
    numbered = [(line, number) for number, line in enumerate(seen.lines)]
    numbers = sorted({*dict(numbered).values(), *dict(reversed(numbered)).values()})
    raised = 0
    for number in numbers:
        raising, where = Raising(folders, number, error), seen.lines[number]
        assert others_replies(runner, call, raising) == expected, where
        assert (scheduler.free_blocks, torch.is_grad_enabled()) == (blocks, True), where
        assert all(request.has_ended for request in scheduler.waiting), where
        raised += raising.raised is not None
    assert raised > 0.95 * len(numbers)
    assert torch.get_rng_state().equal(random_state)
