import json

from support.processes import FORKED_PROGRAMS, cli


def checks(done):
    return {check["name"]: check for check in json.loads(done.out)["checks"]}


def test_the_self_test_finds_what_a_device_does_otherwise_than_we_assume(tmp_path):
    env = {
        "MOCK_NPU_MISSING": "npu_swiglu",
        "MOCK_NPU_WRONG": "npu_rotary_mul:ge:bfloat16:128",
        "MOCK_NPU_IGNORES_MOVED_RESULTS": 1,
        "ASCEND_API_TOKEN": "secret",
    }
    (folder := tmp_path / "work").mkdir()
    done = cli("doctor", "--self-test", "--json", env=env, cwd=folder, prelude=FORKED_PROGRAMS).ok()
    found = checks(done)
    failing = [name for name, check in found.items() if check["status"] != "ok"]
    assert failing == ["npu_swiglu", "moved GE results", "numerics of npu_rotary_mul"]
    assert "in a GE graph for bfloat16 of size 128" in found[failing[2]]["detail"]
    for compiler in ("torchair", "npugraph_ex"):
        assert found[f"{compiler} on a second device"]["data"]["statuses"] == ["hit"] * 3
        assert found[f"self-test of {compiler}"]["data"]["warm"]["eager_step_ms"] > 0
    assert "ACL replay" in found
    assert done.json["system"]["found"]["chip"] == "Ascend910B3"
    assert "secret" not in done.out
    assert not list(folder.iterdir())


def test_a_package_that_ge_needs_is_missing():
    prelude = """
        from graph_backend import _versions
        installed = _versions.installed
        _versions.installed = lambda name: None if name == "scipy" else installed(name)
    """
    done = cli("doctor", "--json", prelude=prelude)
    assert (done.code, checks(done)["GE's Python packages"]["fix"]) == (1, "pip install scipy")
