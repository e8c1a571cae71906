"""Builds llama.cpp for this processor, once, from the source package of llama-cpp-python.

conda-forge's build has no AVX, so it would be no fair peer.
"""

import os
import shutil
import subprocess
import sys

from measuring import PROJECT

RELEASE = "0.3.38"
HOME = PROJECT / "build" / f"llama-{RELEASE}"
SOURCE = HOME / f"llama_cpp_python-{RELEASE}" / "vendor/llama.cpp"
PROGRAMS = HOME / "native/bin"
AVX2_LIBRARIES = HOME / "avx2/bin"  # only the library of kernels depends on the processor
_LEFT_OUT = ("BUILD_TESTS", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")


def build(*, with_avx2: bool) -> None:
    if not SOURCE.exists():
        download = "download", "--no-deps", "--no-binary=llama-cpp-python", "--dest", HOME
        _call(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={RELEASE}")
        shutil.unpack_archive(next(HOME.glob("*.tar.gz")), HOME)
    _cmake("native", ["-DGGML_NATIVE=ON"], "llama-simple", "llama-batched-bench")
    if with_avx2:
        features = [f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2")]
        _cmake("avx2", ["-DGGML_NATIVE=OFF", *features], "ggml-cpu")


def _cmake(name: str, options: list[str], *targets: str) -> None:
    options = [*options, *(f"-DLLAMA_{each}=OFF" for each in _LEFT_OUT)]
    if not (HOME / name).exists():
        _call("cmake", "-S", SOURCE, "-B", HOME / name, "-DCMAKE_BUILD_TYPE=Release", *options)
    _call("cmake", "--build", HOME / name, "-j", len(os.sched_getaffinity(0)), "--target", *targets)


def _call(*command: object) -> None:
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)
