"""A serving step happens whole or not at all."""

import signal

import pytest
import torch
from support import interrupts
from support.interrupts import LIMITS, OPEN, OWN, SEEDED, content, in_thread
from support.models import save_tiny
from support.processes import script, write

from graph_backend import GraphError, ModelRunner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def runner(model, tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # waking a second one takes longer than these steps
    options = {"compiler": "fx", "cache_dir": tmp_path_factory.mktemp("cache")} | LIMITS
    yield ModelRunner(model, additional_config={"enable_graph_mode": True}, **options)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("call", "error", "folders"),
    [
        (interrupts.generating, KeyboardInterrupt, ["runner", "graphs/graph.py"]),
        (interrupts.streaming, RuntimeError, ["runner/serve/serving.py", "runner/serve/reply.py"]),
    ],
)
def test_raising_at_each_line(runner, call, error, folders):
    interrupts.assert_no_line_harms_others(runner, call, error, folders)


def test_an_interrupt_at_each_line_after_the_model_has_failed(runner, monkeypatch):
    expected, serving = runner.generate([OWN], 3), runner._engine.serving
    blocks, raised = serving.scheduler.free_blocks, []

    def fail(*inputs):
        raised.append(len(raising.lines))
        raise MemoryError

    def attempt():
        with monkeypatch.context() as patch, raising:
            patch.setattr(serving, "decode", fail)
            runner.generate([OWN], 3)

    raising = interrupts.Raising(["runner/serve/serving.py"])
    with pytest.raises(MemoryError):
        attempt()
    assert len(raising.lines) > raised[0]
    for number in range(raised[0], len(raising.lines)):
        raising = interrupts.Raising(["runner/serve/serving.py"], number, KeyboardInterrupt)
        attempt()
        assert serving.scheduler.free_blocks == blocks
        assert in_thread(lambda: runner.generate([OWN], 3)).result(60) == expected


def test_a_signal_handler_cannot_enter_the_step_that_it_interrupted(runner, monkeypatch):
    expected = content(runner.stream(OPEN, 9, **SEEDED))
    stream = runner.stream(OPEN, 9, **SEEDED)
    first = next(stream)
    before = signal.signal(signal.SIGUSR1, lambda *_: runner.generate([OWN]))
    with monkeypatch.context() as patch:
        patch.setattr(
            runner._engine.serving, "decode", lambda *_: signal.raise_signal(signal.SIGUSR1)
        )
        with pytest.raises(GraphError, match="in the middle of its own step"):
            runner.generate([OWN])
    signal.signal(signal.SIGUSR1, before)
    assert content([first, *stream]) == expected


START = """
import os, random, signal, sys, threading, time
from support.interrupts import *
runner = graph_backend.ModelRunner(sys.argv[1], **LIMITS)
scheduler = runner._engine.serving.scheduler
blocks = scheduler.free_blocks

def reply():
    return content(runner.stream(QUEUED, 12, **SEEDED))

expected = reply()
"""


def test_real_interrupts_while_another_thread_is_served(model, tmp_path):
    program = """
is_calling, caught = False, 0

def interrupt(*_):
    if is_calling:
        raise KeyboardInterrupt

def press():
    pauses = random.Random(0)
    while caught < 100:
        time.sleep(pauses.random() / 100)
        os.kill(os.getpid(), signal.SIGINT)

def other():
    replies = [reply()]
    while caught < 100:
        replies.append(reply())
    return replies

signal.signal(signal.SIGINT, interrupt)
sys.setswitchinterval(1e-4)
torch.set_num_threads(1)
pressing, replies = in_thread(press), in_thread(other)
while caught < 100:
    try:
        is_calling = True
        (generating if caught % 2 else streaming)(runner)
        is_calling = False
    except KeyboardInterrupt:
        is_calling = False
        caught += 1
pressing.result(60)
assert all(each == expected for each in replies.result(60))
assert (scheduler.free_blocks, torch.is_grad_enabled()) == (blocks, True)
"""
    script(write(tmp_path / "program.py", START + program), model).ok()


def test_a_fork_while_another_thread_is_in_a_step(model, tmp_path):
    program = """
stream = runner.stream(QUEUED, 12, **SEEDED)
first = next(stream)
finish = paused_at("_commit", lambda: runner.generate([QUEUED] * 9, 12, **SEEDED))
if (child := os.fork()) == 0:
    signal.alarm(60)
    is_right = content([first, *stream]) == expected and scheduler.free_blocks == blocks
    os._exit(0 if is_right and reply() == expected else 1)
assert os.waitpid(child, 0)[1] == 0
assert [content([each]) for each in finish()] == [expected] * 9
assert content([first, *stream]) == expected
"""
    script(write(tmp_path / "program.py", START + program), model).ok()
