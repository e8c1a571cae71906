"""Which versions belong together, and which have been run. Imports no torch."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

from graph_backend._log import warn_once
from graph_backend.settings import from_variable

# The releases that the test suites have been run with.
TESTED = {"torch": ("2.10", "2.13"), "torch-npu": ("2.10", "2.13"), "vllm": ("0.35",)}
# The CANN release that the vendor names for each torch-npu.
CANN_FOR = {
    "2.5.1": "8.1.RC1",
    "2.6.0": "8.2.RC1",
    "2.7.1": "8.3.RC1",
    "2.8.0": "8.3.RC1",
    "2.9.0": "8.5.0",
    "2.10.0": "9.0.0",
    "2.10.0.post4": "9.1.0",
}
NO_CANN_FIX = (
    "install CANN and source its set_env.sh, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to use the CPU"
)


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def untested(distribution: str, version: str) -> str | None:
    if series(version) in TESTED[distribution]:
        return None
    return (
        f"ascend-graph has not been run with {distribution} {version}; "
        f"it has with {' and '.join(TESTED[distribution])}"
    )


def warn_if_untested(distribution: str, version: str) -> None:
    if message := untested(distribution, version):
        warn_once(message)


def cann_on_disk() -> str | None:
    home = from_variable("cann_home")
    install = f"{platform.machine()}-linux/ascend_toolkit_install.info"
    return _version_in(home / install) or _version_in(home / "compiler/version.info")


def driver_on_disk() -> str | None:
    return _version_in(Path("/usr/local/Ascend/driver/version.info"))


def _version_in(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        found = re.search(r"(?im)^version\s*=\s*(\S+)", path.read_text(errors="replace"))
        return found[1] if found else None
    return None
