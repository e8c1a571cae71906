"""Ascend's Triton binaries and static kernels cannot be built without CANN.

So these tests hand the vendor's own Python made-up ones to store. They show that it finds them
again after a restore in another place, and no more than that.
"""

import shutil
import textwrap

import pytest
from support import vendor
from support.processes import fresh, write

PROGRAM = """
    import os, sys
    from pathlib import Path
    from graph_backend.folders.folder import Folder
    from graph_backend.folders.restoring import Folders, Provenance
    from graph_backend.cache.layered import Cache
    from graph_backend.cache.key import GraphKey
    from graph_backend.vllm_plugin import compat
    from graph_backend.folders import table

    cache, private = map(Path, sys.argv[1:])
    spec, store, key = table.{spec}, Folders(Cache(cache)), GraphKey({{}})
    folder = Folder(spec, private / spec.place)
    os.environ.update(table.variables(private))
    restored = store.restore(key, folder)
    {body}
    store.save(key, folder, Provenance("model", "vllm-ascend"), restored)
    """
TRITON = """
    import runpy
    manager = runpy.run_path(os.environ["CACHE_PY"])["get_cache_manager"]("ab" * 32)
    if group := manager.get_group("kernel.json"):
        print("FOUND", Path(group["kernel.npubin"]).read_bytes().decode())
    else:
        manager.put_group("kernel.json", {"kernel.npubin": manager.put(b"binary", "kernel.npubin")})
    """
STATIC = """
    import subprocess, torch_npu
    from npugraph_ex._acl_concrete_graph import static_kernel as vendor
    with compat.static_kernels_in(private):
        outputs = vendor.safe_resolve_output_dir(None)
    index = vendor._get_cache_path(outputs)
    if found := vendor._query_static_kernel_cache(index, "key"):
        subprocess.run([found / "kernels.run"], check=True)
    else:
        (outputs / "dumped.json").write_text("{}")
        (outputs / "kernels.run").write_text("#!/bin/sh\\necho FOUND binary")
        (outputs / "kernels.run").chmod(0o700)
        vendor._update_static_kernel_cache(index, "key", outputs)
    assert not restored or not list(folder.path.rglob("dumped.json"))
    """


@pytest.mark.parametrize(
    ("spec", "body"),
    [("TRITON_KERNELS", TRITON), ("STATIC_KERNELS", STATIC)],
    ids=["Triton", "static"],
)
def test_after_a_restore_in_another_place(spec, body, tmp_path, cache):
    source = textwrap.dedent(PROGRAM).format(spec=spec, body=textwrap.dedent(body))
    program = write(tmp_path / "program.py", source)
    triton = vendor.wheel("triton-ascend", "3.2.0")
    how = {"env": {"CACHE_PY": triton / "triton/runtime/cache.py"}, "cwd": tmp_path}
    first, second = tmp_path / 'a "first" place', tmp_path / "é second"
    assert "FOUND" not in fresh(program, cache, first, **how).ok().out
    shutil.rmtree(first)
    assert "FOUND binary" in fresh(program, cache, second, **how).ok().out
    assert not (tmp_path / "static_kernel_compile_outputs").exists()
