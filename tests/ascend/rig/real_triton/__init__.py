"""The vendor's Triton and its kernel compiler, over the mock of CANN.

Every step runs down to `hivmc`, which turns HIVM text into the chip's code and comes only with
CANN. Its stand-in returns that text. Launchers are built and called, and compute nothing.
"""

import compileall
import hashlib
import os
import shutil
from functools import partial
from pathlib import Path

from support import vendor

HERE = Path(__file__).parent
WHEELS = {"triton-ascend": "3.2.0", "ascendnpu-ir": "1.2.0", "pybind11": "3.1.0"}


def install(site):
    for name, release in WHEELS.items():
        wheel = vendor.wheel(name, release)
        shutil.copytree(wheel, site, copy_function=os.link, dirs_exist_ok=True)
    programs = [*site.glob("ascendnpuir/bin/*"), *site.glob("triton/backends/ascend/*-opt")]
    for program in programs:  # unzipping has lost the mode
        program.chmod(0o755)
    compileall.compile_dir(site, quiet=2, workers=0)


def extend_cann(mock, torch_npu, home):
    shutil.copytree(mock, home, copy_function=os.link)
    shutil.copytree(HERE / "bin", home / "bin")
    (runtime := home / "include/runtime/runtime").mkdir(parents=True)
    shutil.copy(HERE / "rt.h", runtime)
    for name in ("acl", "profiling"):
        shutil.copytree(torch_npu / "include/third_party/acl/inc" / name, home / "include" / name)
    (home / "lib64/libruntime.so").write_text("INPUT(-lascendcl)\n")  # a linker script


def added_to(variables):
    """Takes the variables of the mock NPU."""
    mock = Path(variables["ASCEND_HOME_PATH"])
    torch_npu = Path(variables["PYTHONPATH"].split(os.pathsep)[0], "torch_npu")
    sources = b"".join(path.read_bytes() for path in sorted([HERE / "rt.h", *HERE.glob("bin/*")]))
    name = f"{mock.name}-for-triton-{hashlib.sha256(sources).hexdigest()[:12]}"
    cann = vendor.made(name, partial(extend_cann, mock, torch_npu))
    site = vendor.made(f"{vendor.wheel(*next(iter(WHEELS.items()))).name}-on-the-mock", install)
    paths = [path for path in variables["PYTHONPATH"].split(os.pathsep) if "/triton-3" not in path]
    return {name: value for name, value in variables.items() if name != "TRITON_INTERPRET"} | {
        "ASCEND_HOME_PATH": str(cann),
        "PATH": os.pathsep.join([f"{cann}/bin", f"{site}/ascendnpuir/bin", variables["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(site), *paths]),
    }
