"""What has no version is known by its content, or never hits."""

import os
from pathlib import Path

import pytest
from support.processes import script, write

PROGRAM = """
    import ctypes, json, sys, torch, torch_npu, graph_backend

    unknown, *libraries = sys.argv[1:]
    ask = torch_npu.npu.utils.get_cann_version
    torch_npu.npu.utils.get_cann_version = lambda part: "" if part == unknown else ask(part)
    for library in libraries:
        ctypes.CDLL(library)
    graph_backend.capture(torch.sin, lambda n: torch.ones(n, device="npu"), [2], compiler="fx")
    print(json.dumps(graph_backend.stats()["hits"]))
    """


@pytest.fixture
def program(tmp_path):
    return write(tmp_path / "program.py", PROGRAM)


@pytest.mark.parametrize(("part", "fix"), [("CANN", "ASCEND_HOME_PATH"), ("DRIVER", "mount")])
def test_an_unknown_version_never_hits(part, fix, program):
    starts = [script(program, part) for _ in range(2)]
    assert [start.json for start in starts] == [0, 0]
    assert fix in starts[1].err


def test_a_driver_without_a_version_is_known_by_its_library(program, tmp_path):
    content = (Path(os.environ["ASCEND_HOME_PATH"]) / "lib64/libhccl.so").read_bytes()
    library, hits = tmp_path / "libascend_hal.so", []
    for build in (b"1", b"1", b"2"):
        library.write_bytes(content + build)
        hits.append(script(program, "DRIVER", library).json)
    assert hits == [0, 1, 0]
