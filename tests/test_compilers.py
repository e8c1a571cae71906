"""A new compiler is one file and one line."""

import ast
import shutil
from pathlib import Path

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


def test_a_new_compiler_builds_hits_and_is_listed(tmp_path):
    compilers = shutil.copytree(PACKAGE, tmp_path / "graph_backend") / "compilers"
    write(compilers / "zipped.py", THE_FILE)
    registry, start = compilers / "registry.py", "COMPILERS = {\n"
    registry.write_text(registry.read_text().replace(start, start + THE_LINE))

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
