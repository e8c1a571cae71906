"""CANN's Python binding. vllm-ascend imports it for every start, and calls it in sleep mode."""

import ctypes


def memcpy(to, room, source, size, kind):
    ctypes.memmove(to, source, size)
    return 0
