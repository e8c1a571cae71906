"""Vendors' wheels, fetched and unpacked under `.vendor` but never installed."""

import compileall
import ctypes
import functools
import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import filelock
import torch

HOME = Path(__file__).parents[2] / ".vendor"
STANDIN = Path(__file__).parents[1] / "ascend/standin"
_TORCH_NPU = {"2.13": "2.13.0", "2.10": "2.10.0.post4"}


def version():
    return _TORCH_NPU[".".join(torch.__version__.split(".")[:2])]


def unpacked():
    return wheel("torch-npu", version()) / "torch_npu"


def wheel(name, release):
    def fetch(target):
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", target.parent]
        subprocess.run([sys.executable, "-m", "pip", *download, f"{name}=={release}"], check=True)
        with zipfile.ZipFile(next(target.parent.glob("*.whl"))) as archive:
            kept = [file for file in archive.namelist() if file.endswith((".py", ".yaml", ".txt"))]
            archive.extractall(target, kept)
        # Tests write no bytecode, so each new process would compile the vendor's Python again.
        for package in target.glob("torch_npu/dynamo"):
            compileall.compile_dir(package, quiet=2)

    return _made(f"{name}-{release}", fetch)


@functools.cache
def host_device():
    source, home = STANDIN / "torch_npu/host_device.cpp", Path(torch.__file__).parent

    def build(target):
        flags = ["-shared", "-fPIC", "-std=c++20", f"-I{home}/include", f"-L{home}/lib"]
        subprocess.run(["g++", source, "-o", target, *flags, "-lc10", "-ltorch_cpu"], check=True)

    tag = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    return ctypes.CDLL(str(_made(f"host-device-{tag}.so", build)))


def _made(name, make):
    if not (path := HOME / name).exists():
        HOME.mkdir(exist_ok=True)
        with filelock.FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(dir=HOME) as scratch:
            if not path.exists():
                make(Path(scratch, name))
                Path(scratch, name).rename(path)
    return path
