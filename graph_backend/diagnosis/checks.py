"""Checks of the installation and of the cache root."""

import os
import platform
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import graph_backend
from graph_backend import _versions
from graph_backend._errors import DamagedError, UnknownFormatError
from graph_backend.cache.record import Entry
from graph_backend.cache.storage.local import LocalStorage
from graph_backend.cache.store import Store
from graph_backend.diagnosis.finding import Finding
from graph_backend.settings import from_variable
from graph_backend.vllm_plugin import allowlist

_LOW_DISK = 2**30
_GE_PACKAGES = ("protobuf", "attrs", "decorator", "scipy")
_REPORTED_PACKAGES = (
    *("torch", "torch-npu", "transformers", "numpy", "vllm", "vllm-ascend", "triton-ascend"),
    *_GE_PACKAGES,
)
_REPORTED_VARIABLE = re.compile(
    r"ASCEND_\w+_(PATH|DEVICES|LEVEL|BLOCKING)|ACL_OP_\w+|SOC_VERSION|TASK_QUEUE_ENABLE"
    r"|PYTORCH_NPU_ALLOC_CONF|COMPILE_CUSTOM_KERNELS|TORCH_DEVICE_BACKEND_AUTOLOAD|LD_LIBRARY_PATH"
    r"|VLLM_ASCEND_ENABLE_NZ"
)


def system(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Describes the machine for a bug report. It lists only variables that hold no secret."""
    return {
        "ascend_graph": graph_backend.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: _versions.installed(name) for name in _REPORTED_PACKAGES},
        "variables": {k: v for k, v in os.environ.items() if _REPORTED_VARIABLE.fullmatch(k)},
        "found": dict(facts),
    }


def installation(facts: Mapping[str, Any]) -> Iterator[Finding]:
    """Checks the packages, the device and the compiler. `facts` is the answer of `probe.py`."""
    torch = facts.get("torch") or _versions.installed("torch")
    torch_npu = facts.get("torch_npu") or _versions.installed("torch-npu")
    if "error" in facts:
        fix = _versions.NO_CANN_FIX if torch_npu else "reinstall torch"
        yield Finding("torch", "broken", f"{torch} cannot be imported: {facts['error']}", fix)
    else:
        yield _version("torch", str(torch))
    if torch_npu:
        yield from _ascend(facts, str(torch), torch_npu)
    else:
        yield Finding("torch-npu", "ok", "not installed, so graphs are built for the CPU")
    yield from _parts(facts, str(torch))
    if problem := allowlist.problem():
        yield Finding("VLLM_PLUGINS", "broken", *problem)
    if "cxx_error" in facts:
        yield Finding("C++ compiler", "broken", facts["cxx_error"], "install g++ 10 or later")
    elif facts.get("cxx"):
        yield Finding("C++ compiler", "ok", shlex.join(facts["cxx"]))
    elif facts.get("device") == "cpu":
        detail, _, fix = facts["cxx_missing"].partition("; ")
        yield Finding("C++ compiler", "warning", f"{detail}; new graphs will use fx", fix)


def cache(root: Path) -> Iterator[Finding]:
    store = Store(folder := LocalStorage(root))
    if reason := folder.why_unusable():
        yield Finding("cache", "broken", *reason.split("; ", 1))
        return
    nearest = next(filter(os.path.exists, (root, *root.parents)))
    try:
        store.check(found := store.survey(Entry.folder))
    except OSError as error:
        yield Finding("cache", "broken", str(error), "give this user the right to read it")
        return
    if damaged := found.failed(DamagedError):
        detail = f"{len(damaged)} damaged entries in {root}"
        yield Finding("cache", "broken", detail, "run `graph-cache prune`, then warm again")
    else:
        yield Finding("cache", "ok", f"{len(found.records)} sound entries in {root}")
    if newer := found.failed(UnknownFormatError):
        detail = f"{len(newer)} entries are of a newer format"
        yield Finding("cache format", "warning", detail, "upgrade ascend-graph")
    if not os.access(nearest, os.W_OK):
        detail = f"{nearest} is read-only, so new graphs are not kept"
        yield Finding("cache space", "warning", detail, "warm it first, or set GRAPH_CACHE_DIR")
    elif (free := shutil.disk_usage(nearest).free) < _LOW_DISK:
        detail = f"{free >> 20} MiB are free"
        yield Finding("cache space", "warning", detail, "run `graph-cache prune --max-size`")


def _parts(facts: Mapping[str, Any], torch: str) -> Iterator[Finding]:
    """Says which parts of ascend-graph work. An older image is not broken, and gets warnings."""
    yield Finding("cache commands", "ok", "work with any torch, or none")
    error = facts.get("graphs_error")
    if "error" in facts:
        error = "torch cannot be imported; fix that first"
    is_old = "error" not in facts and bool(_versions.too_old("torch", torch))
    yield _part("torch.compile and capture", error, f"work with torch {torch}", is_old)
    transformers = _versions.installed("transformers")
    if not error:
        error = facts.get("runner_error")
        is_old = bool(transformers and _versions.too_old("transformers", transformers))
    yield _part("runner", error, f"works with transformers {transformers}", is_old)
    if vllm := _versions.installed("vllm"):
        from graph_backend.vllm_plugin import compat  # not at the top, for the other commands' sake

        if reason := compat.why_untested(vllm):
            reason = f"graph mode caches only kernels, and no graphs: {reason}; use such a release"
        yield _part("vllm", reason, f"graph mode works with {vllm}", is_old=True)


def _part(name: str, error: str | None, working: str, is_old: bool) -> Finding:
    if error is None:
        return Finding(name, "ok", working)
    detail, _, fix = error.rpartition("; ")
    return Finding(name, "warning" if is_old else "broken", detail, fix)


def _version(distribution: str, version: str) -> Finding:
    message = _versions.untested(distribution, version)
    if message and not _versions.too_old(distribution, version):  # the parts say what is too old
        newest = _versions.NEWEST[distribution]
        return Finding(distribution, "warning", message, f"install {distribution} {newest}")
    return Finding(distribution, "ok", version)


def _ascend(facts: Mapping[str, Any], torch: str, torch_npu: str) -> Iterator[Finding]:
    release = torch.partition("+")[0]
    if release.split(".")[:3] != torch_npu.partition("rc")[0].split(".")[:3]:
        detail = f"{torch_npu} does not pair with torch {torch}"
        yield Finding("torch-npu", "broken", detail, f"install torch-npu {release}")
    elif "npu_error" in facts:
        yield Finding("torch-npu", "broken", *facts["npu_error"].rsplit("; ", 1))
    else:
        yield _version("torch-npu", torch_npu)
    yield _ge_packages()
    yield _cann(facts.get("cann") or _versions.cann_on_disk(from_variable("cann_home")), torch_npu)
    if facts.get("device") == "npu":
        yield Finding("chip", "ok", f"{facts['chip']}, driver {facts['driver']}")
    elif "torch_npu" in facts:
        fix = "check the driver with `npu-smi info`, and ASCEND_RT_VISIBLE_DEVICES"
        yield Finding("chip", "broken", "no NPU was found", fix)
    for name, reason in facts.get("operators", {}).items():
        if reason:
            yield Finding(name, "warning", *reason.rsplit("; ", 1))
        else:
            yield Finding(name, "ok", "present")


def _ge_packages() -> Finding:
    name = "GE's Python packages"
    if missing := [each for each in _GE_PACKAGES if not _versions.installed(each)]:
        detail = f"torchair needs {', '.join(missing)}"
        return Finding(name, "broken", detail, f"pip install {' '.join(missing)}")
    return Finding(name, "ok", ", ".join(_GE_PACKAGES))


def _cann(version: str | None, torch_npu: str) -> Finding:
    if version in (None, "unknown"):
        fix = "install CANN, and source its set_env.sh so that ASCEND_HOME_PATH is set"
        return Finding("CANN", "broken", "not found", fix)
    wanted = _versions.CANN_FOR.get(torch_npu) or _versions.CANN_FOR.get(
        torch_npu.split(".post")[0]
    )
    if wanted is None:
        return Finding("CANN", "ok", f"{version}; no pairing is known for torch-npu {torch_npu}")
    if str(version).upper().startswith(wanted):
        return Finding("CANN", "ok", str(version))
    detail = f"{version} does not pair with torch-npu {torch_npu}"
    return Finding("CANN", "warning", detail, f"install CANN {wanted}")
