"""The folders under `graph-cache run` whose compilers come only with CANN or a chip.

Their files are stand-ins. For static kernels, the vendor's own Python stores and finds them.
"""

import os
import shutil
import subprocess

import pytest
from support import jobs
from support.jobs import lines, warnings

STATIC = """
import subprocess, sys, torch_npu
from npugraph_ex._acl_concrete_graph import static_kernel as vendor
for key in sys.argv[1:]:
    outputs = vendor.safe_resolve_output_dir(None)
    index = vendor._get_cache_path(outputs)
    if found := vendor._query_static_kernel_cache(index, key):
        subprocess.run([found / "kernels.run"], check=True)
    else:
        (outputs / "kernels.run").write_text(f"#!/bin/sh\\necho found {key}")
        (outputs / "kernels.run").chmod(0o700)
        vendor._update_static_kernel_cache(index, key, outputs)
"""


@pytest.fixture
def new_pod(tmp_path):
    return jobs.pods(tmp_path, GRAPH_CACHE_REMOTE=tmp_path / "remote", GRAPH_CACHE_PUSH=1)


def test_static_kernels_of_several_pods_are_found_in_another_working_folder(new_pod):
    (first := new_pod()).python(STATIC, "a").ok()
    shutil.rmtree(first.work)
    second = new_pod()
    before = [jobs.RUN[0], "-c", STATIC, "by_another_toolchain"]
    subprocess.run(before, env=second.env, cwd=second.work, check=True, capture_output=True)
    assert second.python(STATIC, "a", "b", "by_another_toolchain").ok().out.count("found") == 2
    found = new_pod().python(STATIC, "a", "b", "by_another_toolchain").ok().out
    assert found == "found a\nfound b\n"
    assert "restored 3 static_kernels" in (idle := new_pod()).run("true").ok().err
    assert os.listdir(idle.work) == []


def test_operators_deep_gemm_and_tilelang_keep_only_whole_kernels(new_pod, tmp_path):
    for package in ("deep_gemm", "tilelang"):
        (tmp_path / "site" / package).mkdir(parents=True)
        (tmp_path / "site" / package / "__init__.py").touch()
    path = f"{os.environ['PYTHONPATH']}:{tmp_path / 'site'}"
    writes = f"""
        mkdir -p "$ACL_OP_COMPILER_CACHE_DIR/kernel_cache/chip" && cd "$_"
        cp /bin/true whole.o; head -c 9000 /bin/true >cut.o; cp /bin/true alone.o
        echo '{{}}' | tee whole.json >cut.json
        for each in "$DG_JIT_CACHE_DIR"/{{cache,tmp}}/k "$TILELANG_CACHE_DIR"/1/x/kernels/{"0" * 64}
        do mkdir -p "$each"; cp /bin/true "$each/k.so"; done
        exit $0
        """
    killed = new_pod(PYTHONPATH=path).run("bash", "-c", writes, 1)
    assert lines(killed)[1].startswith("built and stored 1 single_operator (")
    new_pod(PYTHONPATH=path).run("bash", "-c", writes, 0).ok()
    assert jobs.kernels(tmp_path / "remote") == [
        f"1/x/kernels/{'0' * 64}",
        "cache/k",
        "kernel_cache/chip/whole",
    ]
    compares = 'cd "$ACL_OP_COMPILER_CACHE_DIR"/*/chip; cmp whole.o /bin/true && ls'
    assert new_pod().run("bash", "-c", compares).ok().out == "whole.json\nwhole.o\n"

    (custom := tmp_path / "custom").mkdir()
    (custom / "operator.cpp").write_text("another version")
    missed = new_pod(ASCEND_CUSTOM_OPP_PATH=custom).run("true")
    assert "missed single_operators: custom operators changed" in missed.err


@pytest.mark.parametrize("unknown", ["MOCK_NPU_CANN", "MOCK_NPU_CHIP"])
def test_with_an_unknown_version_nothing_is_shared(unknown, new_pod):
    done = new_pod(**{unknown: ""}).run("env")
    [warning] = warnings(done)
    assert ("is unknown" in warning, "ascend-graph-private" in done.ok().out) == (True, False)
