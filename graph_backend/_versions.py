"""Knows which versions belong together, and which have been tested. It imports no torch."""

import contextlib
import platform
import re
from pathlib import Path

from graph_backend._log import warn_once

# The first and the last release that the test suites have been run with.
OLDEST = {"torch": "2.10", "transformers": "5.5.4", "torch-npu": "2.10"}
NEWEST = {"torch": "2.16", "transformers": "5.27", "torch-npu": "2.13"}
# The plugin patches private names of vLLM and vllm-ascend, which change in each release.
VLLM = ("0.23", "0.30", "0.35")
VLLM_FOR_OWN_CAPTURE = "0.35"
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
CANN_HOME = Path("/usr/local/Ascend/ascend-toolkit/latest")
NO_CANN_FIX = (
    "install CANN and source its set_env.sh, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to use the CPU"
)


def installed(distribution: str) -> str | None:
    from importlib import metadata  # it takes as long to import as Python takes to start

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """Returns the leading numbers, so a vendor's build or a candidate counts as the release."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def too_old(distribution: str, version: str) -> str | None:
    oldest = OLDEST[distribution]
    if release(version) >= release(oldest):
        return None
    return f"{distribution} {oldest} or later is needed, and {version} is installed"


def untested(distribution: str, version: str) -> str | None:
    oldest, newest = OLDEST[distribution], NEWEST[distribution]
    if not too_old(distribution, version) and release(version)[:2] <= release(newest):
        return None
    return (
        f"ascend-graph has not been run with {distribution} {version}; "
        f"it has with {oldest} to {newest}"
    )


def warn_if_untested(distribution: str, version: str) -> None:
    if message := untested(distribution, version):
        warn_once(message)


def cann_on_disk(home: Path) -> str | None:
    install = f"{platform.machine()}-linux/ascend_toolkit_install.info"
    return _version_in(home / install) or _version_in(home / "compiler/version.info")


def driver_on_disk() -> str | None:
    return _version_in(Path("/usr/local/Ascend/driver/version.info"))


def _version_in(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        found = re.search(r"(?im)^version\s*=\s*(\S+)", path.read_text(errors="replace"))
        return found[1] if found else None
    return None
