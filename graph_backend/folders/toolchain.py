"""What decides a kernel's content beside its source: the chip, CANN, the compilers and variables.

It is found without importing torch, for the Python and the environment that the job will have.
"""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from graph_backend import _processor, _versions
from graph_backend._errors import UnknownToolchainError
from graph_backend._identity import content_digest
from graph_backend.cache.key import digest, digest_json

T = TypeVar("T")
ABSENT = "absent"
# Triton's compiler for Ascend reads these, and its own key lacks most.
TRITON_VARIABLES = (
    *("TRITON_ALL_BLOCKS_PARALLEL", "TRITON_ASCEND_ARCH", "TRITON_DISABLE_FFTS"),
    *("TRITON_ENABLE_SANITIZER", "TRITON_ENABLE_TASKQUEUE", "ENABLE_UNPUBLISHED_FEATURE"),
    *("TRITON_ENABLE_LIBDEVICE", "TRITON_ENABLE_LIBDEVICE_SIMT", "ENABLE_PRINT_UB_BITS"),
)
# The toolchain is found through these.
SEARCH_VARIABLES = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CC", "CXX", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH"),
    *("ASCEND_CUSTOM_OPP_PATH", "BISHENG_INSTALL_PATH", "TRITON_NPU_COMPILER_PATH"),
)
SERVICE_VARIABLES = r".*_(SERVICE_HOST|(SERVICE_)?PORT(_.+)?)"  # Kubernetes makes them
# A later release may read any variable with its prefix, so all count but those known not to.
_NO_EFFECT = re.compile(
    r".*_(DIR|HOME|COMPILER_PATH|PRINT_AUTOTUNING|CACHE_AUTOTUNING|ALWAYS_COMPILE|PARALLEL_COMPILE"
    r"|COMPILE_ONLY|CLEANUP_TEMP_FILES|PRINT_ON_COMPILATION)"
    f"|{SERVICE_VARIABLES}"
)
_PACKAGES = "torch torch_npu triton vllm_ascend tilelang deep_gemm vllm_ascend_kernels".split()
_ASK_PYTHON = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib.util import find_spec
places = {name: getattr(find_spec(name), "submodule_search_locations", 0) for name in sys.argv[1:]}
places = {name: list(found)[0] for name, found in places.items() if found}
import json
print("\\n" + json.dumps([sys.implementation.cache_tag, places]))
"""
_ASK_CANN = """
import ctypes, json, os, sys
acl, version = ctypes.CDLL(sys.argv[1]), ctypes.create_string_buffer(4096)
if hasattr(acl, "aclsysGetCANNVersion") and acl.aclsysGetCANNVersion(0, version):
    version.value = b""
acl.aclrtGetSocName.restype = ctypes.c_char_p
answer = [version.value.decode(), (acl.aclrtGetSocName() or b"").decode()]
print("\\n" + json.dumps(answer), flush=True)
os._exit(0)
"""
_VERSION_FILES = ("*/version.info", "share/info/*/version.info")
_PATIENCE = 20
_SAMPLE_BYTES = 2**20


class Toolchain:
    """The first of `pythons` that has torch, or else the last, is taken for the job's."""

    def __init__(self, environment: Mapping[str, str], pythons: Sequence[str]) -> None:
        self.environment, self._pythons = dict(environment), pythons
        self._answers: dict[tuple[str, ...], Any] = {}

    def elsewhere(self, environment: Mapping[str, str], python: str | None) -> "Toolchain":
        """Returns the toolchain of another process. What both have in common is not asked twice."""
        other = Toolchain(environment, [python] if python else self._pythons)
        other._answers = self._answers
        return other

    def has(self, *packages: str) -> bool:
        return any(name in self._python[1] for name in packages)

    @property
    def can_compile(self) -> bool:
        with contextlib.suppress(UnknownToolchainError):
            return self.has("torch", "triton")
        return False

    @cached_property
    def is_ascend(self) -> bool:
        loads_npu = self.environment.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != "0"
        return os.path.isdir(self._cann_home) or (loads_npu and self.has("torch_npu"))

    def ingredients(self, parts: Iterable[str]) -> dict[str, str]:
        """`parts` are names of the methods below. Raises if one cannot be identified."""
        return {name: value for part in parts for name, value in getattr(self, part)().items()}

    def prepare(self) -> None:
        """Asks the programs side by side, for `ingredients` to find the answers."""
        with ThreadPoolExecutor() as pool:
            pool.submit(self.inductor)
            if self.can_compile and self.is_ascend:
                for part in (self.ascend, self.bishengir, self.hivmc, self.bisheng, self.operators):
                    pool.submit(part)

    def host(self) -> dict[str, str]:
        """What a library that is built for Python and torch depends on."""
        libc = " ".join(platform.libc_ver())
        return {
            "python": f"{self._python[0]} {platform.machine()} {libc}",
            **self._package("torch"),
            **self._package("torch_npu"),
        }

    def ascend(self) -> dict[str, str]:
        if not self.is_ascend:
            return {}
        home, folders = self._cann_home, self._paths("LD_LIBRARY_PATH")
        libraries = (Path(each, "libascendcl.so") for each in (*folders, home / "lib64"))
        library = next(map(os.path.realpath, filter(os.path.exists, libraries)), "libascendcl.so")
        version, chip = self._once(("CANN", library), lambda: self._ask_cann(library))
        if not (version := version or _versions.cann_on_disk(home)):
            raise UnknownToolchainError("CANN's version is unknown, so source its set_env.sh")
        if not (chip := chip or self.environment.get("SOC_VERSION")):
            raise UnknownToolchainError(
                "the chip is unknown, so source CANN's set_env.sh, or set SOC_VERSION"
            )
        # CANN's packages are installed one by one, and a weekly build keeps the release's number.
        files = [path for pattern in _VERSION_FILES for path in home.glob(pattern)]
        files += [Path(each, "version.info") for each in self._paths("ASCEND_OPP_PATH")]
        builds = digest_json(sorted({digest(p.read_bytes()) for p in files if p.is_file()}))
        return {"chip": chip, "cann": version, "cann.packages": builds}

    def triton(self) -> dict[str, str]:
        default = self._which("clang++") or self._which("g++")
        return {
            **self._package("triton"),
            "program:CC": self._program(self.environment.get("CC") or default),
            **self._variables("TRITON_", *TRITON_VARIABLES),
        }

    def bishengir(self) -> dict[str, str]:
        return self._vendors("bishengir-compile", "npuc")

    def hivmc(self) -> dict[str, str]:
        return self._vendors("hivmc")

    def bisheng(self) -> dict[str, str]:
        return self._vendors("bisheng", "ccec")

    def operators(self) -> dict[str, str]:
        """CANN compiles custom operators from their packages' sources, and keys them by name."""
        opp = self._paths("ASCEND_OPP_PATH") or [self._cann_home / "opp"]
        vendors = [Path(each, "vendors") for each in opp]
        if self.has("vllm_ascend"):  # it adds its own to the variable once it runs
            vendors.append(Path(self._python[1]["vllm_ascend"], "_cann_ops_custom/vendors"))
        places = [
            *self._paths("ASCEND_CUSTOM_OPP_PATH"),
            *(p for v in vendors for p in v.glob("*")),
        ]
        digests = {self._content(place) for place in places if os.path.isdir(place)}
        return {"custom operators": digest_json(sorted(digests)), **self._variables("ASCENDC_")}

    def inductor(self) -> dict[str, str]:
        """It builds for the processor at hand, and its own key has only the widest vectors."""
        return {
            "cpu.features": " ".join(_processor.features()),
            "program:CXX": self._program(self.environment.get("CXX") or "g++"),
        }

    def deep_gemm(self) -> dict[str, str]:
        packages = self._package("deep_gemm") | self._package("vllm_ascend_kernels")
        return packages | self._variables("DG_", "DJ_")

    def tilelang(self) -> dict[str, str]:
        return self._package("tilelang") | self._variables("TILELANG_", "TL_")

    @cached_property
    def _python(self) -> tuple[str, dict[str, str]]:
        """Its tag, and the folder of each package that it has."""
        found = None
        for python in self._pythons:
            question = python, self.environment.get("PYTHONPATH", "")
            found = self._once(question, self._asking(python, "-c", _ASK_PYTHON, *_PACKAGES))
            if found and "torch" in found[1]:
                break
        if not found:
            raise UnknownToolchainError(f"{self._pythons[-1]} does not say which packages it has")
        return found[0], found[1]

    @property
    def _cann_home(self) -> Path:
        return Path(self.environment.get("ASCEND_HOME_PATH") or _versions.CANN_HOME)

    def _ask_cann(self, library: str) -> Sequence[str | None]:
        """In a process of its own, which may crash, and which leaves the device as it ends."""
        return self._asking(sys.executable, "-I", "-S", "-c", _ASK_CANN, library)() or ("", "")

    def _package(self, name: str) -> dict[str, str]:
        """One that pip has not installed, as in a checkout, is known by its content."""
        if not (place := self._python[1].get(name)):
            return {f"package:{name}": ABSENT}
        pattern = re.compile(rf"(?i){name}(?:_ascend)?-([^-]+).*\.(?:dist|egg)-info")
        found = map(pattern.fullmatch, os.listdir(os.path.dirname(place)))
        versions = " ".join(sorted(each[1] for each in found if each))
        return {f"package:{name}": versions or self._content(place)}

    def _vendors(self, *names: str) -> dict[str, str]:
        """Releases differ in where they look first, so the one in each of these places counts."""
        triton = self._python[1].get("triton")
        places = [triton and f"{triton}/backends/ascend/bishengir/bin"]
        places += map(self.environment.get, ("PATH", "BISHENG_INSTALL_PATH"))
        places.append(self.environment.get("TRITON_NPU_COMPILER_PATH"))
        found = (shutil.which(name, path=place) for place in filter(None, places) for name in names)
        programs = dict.fromkeys(map(self._program, filter(None, found)))
        return {f"program:{names[0]}": " ".join(programs) or ABSENT}

    def _program(self, name: str | None) -> str:
        """Its version, and a digest of what it says of itself, its size and both of its ends."""
        if not (path := name and self._which(name)):
            return ABSENT

        def identify() -> str:
            if (said := self._output(path, "--version")) is None:
                raise UnknownToolchainError(f"`{path} --version` fails, so make it work")
            said = re.sub(r"(?m)^(InstalledDir|Configuration file):.*", "", said)
            with open(path, "rb") as file:
                head, size = file.read(_SAMPLE_BYTES), file.seek(0, os.SEEK_END)
                file.seek(max(size - _SAMPLE_BYTES, 0))
                content = digest_json([said, size, digest(head), digest(file.read())])
            version = re.search(r"\d+(\.\d+)+", said)
            return f"{version[0] if version else 'build'} {content[:16]}"

        return self._once((os.path.realpath(path), os.path.basename(path)), identify)

    def _variables(self, *prefixes: str) -> dict[str, str]:
        return {
            f"env:{name}": value
            for name, value in self.environment.items()
            if name.startswith(prefixes) and not _NO_EFFECT.fullmatch(name)
        }

    def _content(self, place: str | Path) -> str:
        real = os.path.realpath(place)
        return self._once((real,), lambda: content_digest(real))

    def _which(self, name: str) -> str | None:
        return shutil.which(name, path=self.environment.get("PATH"))

    def _paths(self, variable: str) -> list[str | Path]:
        return list(filter(None, self.environment.get(variable, "").split(os.pathsep)))

    def _once(self, question: tuple[str, ...], answer: Callable[[], T]) -> T:
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]  # type: ignore[no-any-return]

    def _asking(self, *command: str) -> Callable[[], Any]:
        def ask() -> Any:
            with contextlib.suppress(ValueError, IndexError):
                return json.loads((self._output(*command) or "").splitlines()[-1])

        return ask

    def _output(self, *command: str) -> str | None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                command,
                env=self.environment | {"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE,
                check=True,
            ).stdout.decode(errors="replace")
        return None


def pythons_of(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Returns the interpreters that a command may run in, the likeliest first."""

    def which(name: str) -> str | None:
        return shutil.which(name, path=environment.get("PATH"))

    program = which(command[0]) if command else sys.executable
    if program and is_python(program):
        return [program]
    with contextlib.suppress(OSError), open(program or "", "rb") as file:
        # pip writes a path that is too long for the first line into the second.
        head = os.fsdecode(file.read(1024))
        found = re.match(r"""#!(?:/bin/sh\n'''exec' "?|\s*\S*env\s+|\s*)([^\s"]+)""", head)
        if found and is_python(found[1]) and (python := which(found[1])):
            return [python]
    return list(dict.fromkeys(filter(None, [which("python"), which("python3"), sys.executable])))


def is_python(program: str) -> bool:
    return re.fullmatch(r"python[\d.]*", os.path.basename(program)) is not None
