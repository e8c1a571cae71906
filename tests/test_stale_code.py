"""Whatever alters the computation must miss, and nothing else may."""

import shutil

import pytest
from support.processes import NO_BUILDING, script, write

FILES = {
    "helpers.py": """
        import os
        GAIN = 2.0
        TABLE = {"shift": 1.0}
        def activate(x):
            from late import finish
            x = x.relu() if os.environ.get("ACTIVATION") == "relu" else x.tanh()
            return finish(x * GAIN + TABLE["shift"])
        """,
    "late.py": """
        def finish(x):
            return x.clamp(max=1000)
        """,
    "program.py": """
        import json, os, torch, graph_backend, helpers
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(4, 4)
            def forward(self, x):
                return helpers.activate(self.linear(x))
        model = Model()
        exec(os.environ.get("PATCH", ""))
        graphs = graph_backend.capture(model, lambda n: (torch.randn(n, 4),), [2], compiler="fx")
        x = torch.randn(2, 4) * 5
        torch.testing.assert_close(graphs(x), model(x))
        print(json.dumps(graph_backend.stats()))
        """,
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A project, and the cache that its first start has filled."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "project").mkdir()
    for name, source in FILES.items():
        write(folder / "project" / name, source)
    first = script(folder / "project/program.py", env={"GRAPH_CACHE_DIR": folder / "cache"})
    assert first.json["compiles"] == 1
    return folder


@pytest.fixture
def program(built, tmp_path):
    """A copy of both. The last tests show that copying alone causes no miss."""
    shutil.copytree(built, tmp_path, dirs_exist_ok=True)
    return tmp_path / "project/program.py"


def assert_missed(stats, change):
    # A rebuild after a failed comparison would be right too, but only by luck.
    assert (stats["hits"], stats["compiles"], stats["damaged"]) == (0, 1, 0), change


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("helpers.py", "x.tanh()", "x.sin()"),
        ("helpers.py", "2.0", "2.5"),
        ("late.py", "1000", "1001"),
        ("program.py", "self.linear(x)", "self.linear(-x)"),
    ],
)
def test_edited_source_misses(program, name, old, new):
    path = program.with_name(name)
    path.write_text(path.read_text().replace(old, new))
    assert_missed(script(program).json, new)


PATCHES = [
    "os.environ['ACTIVATION'] = 'relu'",
    "helpers.GAIN = 3.0",
    "helpers.TABLE['shift'] = 0.0",
    "helpers.activate = torch.sigmoid",
    "Model.forward = lambda self, x: self.linear(x)",
    "model.linear.register_forward_pre_hook(lambda module, x: (x[0] * 2,))",
    "torch.nn.modules.module.register_module_forward_hook(lambda *call: call[-1] + 1)",
    "torch.__version__ = '2.13.1'",
]


def test_each_change_at_run_time_misses_and_the_first_version_stays(program):
    for patch in PATCHES:
        assert_missed(script(program, env={"PATCH": patch}).json, patch)
    assert script(program).json["hits"] == 1


def test_another_place_and_environment_hit(program, cache, tmp_path):
    shutil.move(program.parent, tmp_path / "moved")
    shutil.move(cache, tmp_path / "moved cache")
    env = {
        "GRAPH_CACHE_DIR": tmp_path / "moved cache",
        "HOME": tmp_path,
        "HOSTNAME": "other",
        "MASTER_PORT": 1234,
        "TRANSFORMERS_VERBOSITY": "debug",
    }
    stats = script(tmp_path / "moved/program.py", env=env, cwd=tmp_path, prelude=NO_BUILDING).json
    assert (stats["hits"], stats["compiles"]) == (1, 0)


def test_a_secret_that_the_model_reads_is_not_stored(program, cache):
    assert_missed(script(program, env={"ACTIVATION": "hunter2-secret"}).json, "the variable")
    stored = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert b"env:ACTIVATION" in stored
    assert b"hunter2" not in stored
