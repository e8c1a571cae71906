import json

import pytest
from support import caches
from support.processes import CLI, FORKED_PROGRAMS, cli, fresh, write


def findings(done):
    return {check["name"]: check for check in json.loads(done.out)["checks"]}


def test_a_sound_installation_passes_its_self_test():
    found = findings(cli("doctor", "--self-test", "--json", prelude=FORKED_PROGRAMS).ok())
    assert {found[f"self-test of {name}"]["status"] for name in ("inductor", "fx")} == {"ok"}


def test_problems_come_with_their_fixes(cache):
    caches.publish(cache, "a")
    next(cache.glob("objects/*/*")).write_bytes(b"x")
    done = cli(
        "doctor", "--json", env={"CXX_COMPILER": "no-such-compiler"}, prelude=FORKED_PROGRAMS
    )
    assert done.code == 1
    assert "graph-cache prune" in findings(done)["cache"]["fix"]
    assert "install g++" in findings(done)["C++ compiler"]["fix"]
    assert list(findings(done)["cache"]) == ["name", "status", "detail", "fix", "data"]


@pytest.fixture
def without_cann(tmp_path):
    """An installed torch-npu that fails as the real one does, inside `import torch`."""
    (record := tmp_path / "site/torch_npu-2.9.0.dist-info").mkdir(parents=True)
    write(record / "METADATA", "Name: torch-npu\nVersion: 2.9.0\n")
    write(record / "entry_points.txt", "[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    write(tmp_path / "site/torch_npu.py", "raise ImportError('libhccl.so: cannot open')")
    return {"PYTHONPATH": tmp_path / "site", "ASCEND_HOME_PATH": tmp_path}


def test_where_torch_cannot_be_imported(without_cann, llama):
    done = cli("doctor", "--json", env=without_cann)
    found = findings(done)
    assert (done.code, found["CANN"]["status"]) == (1, "broken")
    assert "libhccl.so" in found["torch"]["detail"]
    assert "does not pair with torch" in found["torch-npu"]["detail"]
    line = fresh(*CLI, "warm", "--model", llama, env=without_cann).refusal()
    assert "libhccl.so" in line
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in line
    fresh(*CLI, "list", env=without_cann).ok()


def test_a_cann_that_does_not_pair(without_cann, tmp_path):
    (tmp_path / "compiler").mkdir()
    write(tmp_path / "compiler/version.info", "Version=8.2.RC1\n")
    assert (
        findings(cli("doctor", "--json", env=without_cann))["CANN"]["fix"] == "install CANN 8.5.0"
    )
