"""OpenMP's threads do not survive a fork, and GNU's runtime then waits for them for ever."""

import ctypes
import functools
import os

import torch

_PAUSE_SOFT = 1


@functools.cache
def make_forks_safe() -> None:
    """The threads end before each fork. Each process starts them again when it needs them."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        os.register_at_fork(before=functools.partial(pause, _PAUSE_SOFT))
    else:  # before OpenMP 5.0, the child can only do without them
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
