"""A kernel is launched on the current stream, so that an ACL capture records it.

Nothing is compiled. But a kernel's first launch looks for its files, or leaves some, through
Triton's own cache manager, as a compile would.
"""

import functools
import hashlib
import inspect
import types

import torch
from triton.runtime import JITFunction, cache, interpreter

_Interpreted = interpreter.InterpretedFunction


@functools.cache
def _find_or_compile(function):
    from mock_cann import record

    source = inspect.getsource(function)
    files = cache.get_cache_manager(hashlib.sha256(source.encode()).hexdigest())
    name = function.__name__
    if group := files.get_group(f"{name}.json"):
        with open(group[f"{name}.npubin"]) as binary:
            assert binary.read() == source, "the runtime refuses this kernel's binary"
    else:
        record.compiled("triton", name)
        binary = files.put(source, f"{name}.npubin")
        files.put_group(f"{name}.json", {f"{name}.npubin": binary})


def _address(value):
    """A launch keeps no tensor alive."""
    if isinstance(value, tuple):
        return tuple(map(_address, value))
    if not isinstance(value, torch.Tensor):
        return value
    assert value.is_npu or value.is_pinned(), "a kernel cannot read the host's pageable memory"
    address = value.data_ptr()
    return types.SimpleNamespace(data_ptr=lambda: address, dtype=value.dtype)


class Kernel(JITFunction):
    """Dynamo puts a JITFunction into its graph, and would trace into the interpreter's function."""

    def __init__(self, function, **options):
        super().__init__(function, **options)
        self.interpreted = _Interpreted(function, **options)

    def __call__(self, *arguments, **keywords):
        return self.interpreted(*arguments, **keywords)

    def run(self, *arguments, grid, warmup, **keywords):
        from mock_cann import streams

        _find_or_compile(self.fn)
        if warmup:
            return
        if callable(grid):
            grid = grid(dict(zip(self.arg_names, arguments, strict=False)) | keywords)
        keywords = {name: _address(value) for name, value in keywords.items()}
        options = {"grid": tuple(grid), "warmup": False, **keywords}
        streams.launch(functools.partial(self.interpreted.run, *_address(arguments), **options))


def install():
    interpreter.InterpretedFunction = Kernel
    interpreter.GridExecutor._init_args_hst = lambda self, *given: given
    interpreter.GridExecutor._restore_args_dev = lambda self, *given: None
