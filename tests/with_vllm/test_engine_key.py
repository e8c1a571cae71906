"""A plugin counts in the key of the engine's folders by all of its content."""

import shutil

from support.processes import script, write

PROGRAM = """
    import json, sys
    from graph_backend.vllm_plugin.engine_cache import key

    sys.path.append(sys.argv[1])
    print(json.dumps(key.of_software()["source of plugin"]))
    """
FILES = ["_C.so", "lib/libkernels.so.1", "kernels/add.o", "tiling.json", "linked/layers.py"]


def test_a_file_of_the_same_size_counts_and_the_plugins_place_does_not(tmp_path):
    site = tmp_path / "site"
    (site / "plugin-1.dist-info").mkdir(parents=True)
    write(site / "plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    write(site / "plugin-1.dist-info/entry_points.txt", "[vllm.general_plugins]\nmine = plugin:f\n")
    for folder in (site / "plugin/lib", site / "plugin/kernels", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
    (site / "plugin/linked").symlink_to(tmp_path / "elsewhere")
    (site / "plugin/lib/circle").symlink_to("..")
    for name in ("__init__.py", *FILES):
        (site / "plugin" / name).write_text("1")
    program = write(tmp_path / "program.py", PROGRAM)
    keys = [script(program, site).json]
    assert script(program, shutil.copytree(site, tmp_path / "moved", symlinks=True)).json == keys[0]
    for name in FILES:
        (site / "plugin" / name).write_text("2")
        keys.append(script(program, site).json)
    assert len(set(keys)) == len(keys)
