"""`torch.npu`: memory counters, streams that do nothing, and graphs that record and replay."""

import contextlib
import ctypes
import itertools
import os
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import library

matmul, conv = SimpleNamespace(allow_hf32=False), SimpleNamespace(allow_hf32=True)
captures = []  # of graphs that hold something
_numbers = itertools.count(1)
_allocated, _peak = (ctypes.c_int64.in_dll(library, n) for n in ("allocated_bytes", "peak_bytes"))
_state = SimpleNamespace(graph=None, updating=None, launched=None)


def _nothing(*arguments, **keywords):
    return None


empty_cache = manual_seed_all = set_rng_state = get_rng_state = set_stream_limit = _nothing
_is_in_bad_fork = _lazy_init = _nothing


def is_available():
    return True


is_initialized = is_available


def device_count():
    return 1


def current_device():
    return 0


_get_deterministic_level = current_device


def set_device(device):
    if torch.device(device).index not in (0, None):
        raise RuntimeError("invalid device index")


def get_device_name(device=None):
    return os.environ.get("STANDIN_CHIP", "Ascend910B3")


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def mem_get_info(device=None):
    total = int(os.environ.get("STANDIN_MEMORY", 4 * 2**30))
    return total - _allocated.value, total


def memory_allocated(device=None):
    return _allocated.value


def max_memory_allocated(device=None):
    return _peak.value


def reset_peak_memory_stats(device=None):
    _peak.value = _allocated.value


class Stream:
    wait_event = record_event = wait_stream = _nothing

    def __init__(self, *arguments, **keywords):
        self.stream_id = next(_numbers)


class Event:
    record = wait = reset = _nothing


ExternalEvent = Event
_stream = Stream()


def current_stream(device=None):
    return _stream


def stream(chosen):
    return contextlib.nullcontext()


def get_stream_limit(stream):
    return {"cube_core_num": 20, "vector_core_num": 40}


def graph_pool_handle():
    return (0, next(_numbers))


def synchronize(device=None):
    if _state.graph:
        raise RuntimeError("cannot synchronise while capturing")


class NPUGraph:
    """Tasks keep the addresses and numbers that they were recorded with, until they are updated."""

    reset = _nothing

    def __init__(self):
        self.tasks, self.pool, self.updatable, self.updated = [], None, set(), set()

    def replay(self):
        # On a device, an updatable task waits for its update.
        self.updated = set()
        if not self.updatable:
            self.run()

    def run(self):
        for operator, arguments, keywords, results in self.tasks:
            computed = operator(*arguments, **keywords)
            for result, value in zip(
                results, tree_leaves(computed) if results else (), strict=True
            ):
                result.copy_(value)


class _Recording(TorchDispatchMode):
    def __init__(self, tasks):
        super().__init__()
        self._tasks = tasks
        self.results = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.results.append(self._record(operator, arguments, keywords or {}))
        return self.results[-1]

    def _record(self, operator, arguments, keywords):
        name = operator.name()
        if operator.is_view or name.startswith(("aten::empty", "aten::set_", "aten::_unsafe_view")):
            return operator(*arguments, **keywords)
        if name.endswith("get_max_workspace"):
            return operator(*arguments, **keywords)
        if operator._schema.is_mutable or "out" in keywords:
            self._tasks.append((operator, arguments, keywords, []))
            return keywords.get("out", arguments[0]) if operator._schema.returns else None
        # Capture computes nothing, and so anything that needs a value fails here.
        given, named = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (arguments, keywords))
        if "device" in named:
            assert named["device"].type == "npu", f"{name} waits for the host during capture"
            named["device"] = "meta"
        shapes = operator(*given, **named)
        results = tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="npu"), shapes)
        self._tasks.append((operator, arguments, keywords, tree_leaves(results)))
        return results


@contextlib.contextmanager
def graph(captured, pool=None, **how):
    _state.graph, captured.pool = captured, pool
    try:
        with _Recording(captured.tasks) as recording:
            captured.memory = recording.results  # a pool keeps its memory, whoever frees it
            yield
    finally:
        _state.graph = None
    if captured.tasks:
        captures.append(captured)


def graph_task_group_begin(stream):
    _state.graph.updatable.add(len(_state.graph.tasks))


def graph_task_group_end(stream):
    return _state.graph, len(_state.graph.tasks) - 1


def graph_task_update_begin(stream, handle):
    _state.updating = handle, _Recording(tasks := []).__enter__(), tasks


def graph_task_update_end(stream):
    (updated, index), recording, tasks = _state.updating
    recording.__exit__(None, None, None)
    [updated.tasks[index]] = tasks
    updated.updated.add(index)
    if updated.updated == updated.updatable:
        updated.run()
