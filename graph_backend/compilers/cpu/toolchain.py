"""Building shared libraries for this CPU, and loading them from memory."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from graph_backend._errors import CompileError
from graph_backend.devices import cpu, openmp
from graph_backend.settings import from_variable

# No fast-math and no contraction: rounding must stay that of the eager operators.
_FLAGS = "-shared -fPIC -s -O2 -DNDEBUG -std=c++20 -fopenmp -fno-math-errno -ffp-contract=off"
_MFD_CLOEXEC = 1


def _candidates() -> tuple[str, ...]:
    chosen = from_variable("cxx_compiler") or from_variable("cxx")
    return (chosen,) if chosen else ("g++", "c++", "clang++")


def find_compiler() -> list[str] | None:
    for candidate in _candidates():
        command = [candidate] if shutil.which(candidate) else shlex.split(candidate)
        if shutil.which(command[0]):
            return command
    return None


def why_unavailable() -> str | None:
    if find_compiler():
        return None
    tried = ", ".join(_candidates())
    return f"no C++ compiler was found (tried {tried}); install g++ or set CXX_COMPILER"


def _target() -> list[str]:
    """`ATEN_CPU_CAPABILITY=avx2` limits torch's kernels, and so it limits ours."""
    if platform.machine() == "aarch64":
        return ["-mcpu=native"]
    return ["-march=native", *["-mno-avx512f"] * (cpu.identity()["cpu.capability"] == "AVX2")]


def build_library(source: str, flags: Sequence[str] = ()) -> bytes:
    compiler = find_compiler()
    if compiler is None:
        raise CompileError(why_unavailable())
    command = [*compiler, "kernels.cpp", "-o", "kernels.so", *_FLAGS.split(), *_target(), *flags]
    try:
        with tempfile.TemporaryDirectory(prefix="ascend-graph-") as folder:
            Path(folder, "kernels.cpp").write_text(source)
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
            )
            if from_variable("verbose"):
                print(shlex.join(command), done.stdout + done.stderr, sep="\n", file=sys.stderr)
            if done.returncode == 0:
                return Path(folder, "kernels.so").read_bytes()
    except OSError as error:
        raise CompileError(f"cannot run {compiler[0]} in a temporary folder: {error}") from error
    errors = (line for line in done.stderr.splitlines() if "error" in line)
    raise CompileError(
        f"{compiler[0]} failed ({next(errors, f'exit status {done.returncode}')}); "
        "set VERBOSE=1 to see its output, or use the compiler 'fx'"
    )


@functools.cache
def load_library(content: bytes) -> ctypes.CDLL:
    """Maps the bytes that were verified, so no later change to the cache can crash a server."""
    openmp.make_forks_safe()
    # Never closed: the loader knows a library by its path, so the number must not be reused.
    # From libc, since conda's Python is built without `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ascend_graph", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
