"""A new compiler, kind of record or engine folder is one file and one line."""

import ast
import shutil
from pathlib import Path

import pytest
from support.processes import fresh, write

import graph_backend
from graph_backend.compilers.registry import COMPILERS

PACKAGE = Path(graph_backend.__file__).parent
THE_FILE = '''
    """Stores each piece's source compressed, and runs it as it is."""

    import zlib

    from graph_backend.compilers.base import Compiler
    from graph_backend.compilers.source import load_forward


    class ZippedCompiler(Compiler):
        def lower(self, pieces):
            return lambda: [{"graph.zip": zlib.compress(piece.source.encode())} for piece in pieces]

        def load(self, files):
            return load_forward(zlib.decompress(files["graph.zip"]))
'''
THE_LINE = '    "zipped": Registration("cpu", "zipped:ZippedCompiler"),\n'
PROGRAM = """
    import json, torch, graph_backend

    def model(x):
        return x.sin() + 1

    x = torch.arange(2.0)
    for _ in ("cold", "warm"):
        graphs = graph_backend.capture(model, lambda size: x[:size], [2], compiler="zipped")
        assert graphs(x).equal(model(x))
    compiled = torch.compile(model, backend="ascend_graph", options={"compiler": "zipped"})
    assert compiled(x).equal(model(x))
    print(json.dumps(graph_backend.stats()))
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "graph_backend")


def add_line(path, after, line):
    path.write_text(path.read_text().replace(after, after + line))


def test_a_new_kind_of_record_is_shipped_and_found(package, tmp_path):
    the_file = """
        from graph_backend.cache.record import Entry

        class Tuning(Entry):
            kind: str = "tuning"
            tried: int
        """
    write(package / "cache/kinds/tuning.py", the_file)
    table = package / "cache/kinds/__init__.py"
    add_line(table, "import re\n", "from graph_backend.cache.kinds.tuning import Tuning\n")
    add_line(table, "...] = (\n", "    Tuning,\n")
    program = """
        from pathlib import Path
        from graph_backend.cache.kinds import Tuning
        from graph_backend.cache.layered import Cache
        from graph_backend.cache.record import blobs_of
        from graph_backend.cli.app import app

        files, key = {"best.json": b"[16]"}, "a" * 32
        common = dict(key=key, id=key, compiler="tuner", created=0, compile_seconds=1)
        Cache(Path("first")).publish(Tuning(files=blobs_of(files), tried=9, **common), files)
        app(["push", "remote", "--cache-dir", "first"], standalone_mode=False)
        pod = Cache(Path("second"), remote="remote")
        record, fetched = pod.load_first(pod.find(Tuning, key))
        assert (record.tried, fetched) == (9, files)
        app(["prune", "--all", "--remote", "remote"], standalone_mode=False)
        """
    out = fresh(write(tmp_path / "program.py", program), cwd=tmp_path).ok().out
    assert "tuning: 1 file" in out
    assert "leaving 0 bytes" in out


def test_a_new_folder_is_kept_by_run(package, tmp_path):
    line = 'KernelSpec("tunings", "tuner", ("host",), r"(.+\\.json)", 1, variable="TUNER_DIR"),\n'
    add_line(package / "folders/table.py", "\nKERNELS = (\n", line)

    def run(script):
        command = "-m", "graph_backend.cli", "run", "--", "sh", "-c", script
        return fresh(*command, cwd=tmp_path).ok().out

    run('echo [16] >"${TUNER_DIR:?}/best.json"')
    assert run('cat "$TUNER_DIR/best.json"') == "[16]\n"


def test_a_new_compiler_builds_hits_and_is_listed(package, tmp_path):
    write(package / "compilers/zipped.py", THE_FILE)
    add_line(package / "compilers/registry.py", "COMPILERS = {\n", THE_LINE)

    stats = fresh(write(tmp_path / "program.py", PROGRAM), cwd=tmp_path).json
    assert (stats["compiles"], stats["hits"], stats["eager_calls"]) == (2, 1, 0)
    assert "zipped" in fresh("-m", "graph_backend.cli", "list", cwd=tmp_path).ok().out


def test_no_other_module_decides_by_a_compilers_name():
    def names_one(node):
        return isinstance(node, ast.Constant) and node.value in COMPILERS

    def decides(node):
        """A comparison with a compiler's name, a list of names, or a call that passes one."""
        match node:
            case ast.Compare(left=left, comparators=others):
                return any(map(names_one, [left, *others]))
            case ast.List(elts=items) | ast.Call(args=items):
                return any(map(names_one, items))
        return False

    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "compilers")
        for node in ast.walk(ast.parse(path.read_text()))
        if decides(node)
    ]
    assert found == []
