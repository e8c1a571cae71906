"""The C++ half of vllm-ascend's allocator for sleep mode. Memory that sleeps cannot be touched."""

import ctypes

_runtime = ctypes.PyDLL("libascendcl.so")
_Hook = ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)
_hooks = []


def init_module(note_allocation, note_free):
    _hooks[:] = (
        _Hook(lambda device, size, data: note_allocation((device, size, data, 0))),
        _Hook(lambda device, size, data: note_free(data) and None),
    )
    _runtime.mock_set_hooks(*_hooks)


def python_create_and_map(device, size, data, handle):
    _runtime.mock_set_mapped(ctypes.c_void_p(data), True)


def python_unmap_and_release(device, size, data, handle):
    _runtime.mock_set_mapped(ctypes.c_void_p(data), False)


def install(camem):
    camem.camem_available, camem.lib_name = True, "libascendcl.so"
    for function in (init_module, python_create_and_map, python_unmap_and_release):
        setattr(camem, function.__name__, function)
