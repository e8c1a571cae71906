"""The key fails closed. The model is `x.clamp(max=limit)`, and its examples never reach the limit.

So only the key can tell that the limit has changed: no comparison with eager would.
"""

import datetime
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from support.models import TINY
from support.processes import NO_BUILDING, script, write
from support.values import HOLDERS, LIBRARY, PLACES, UNCHECKED, VALUES, program, started

import graph_backend
from graph_backend import GraphError


def capture(model, size=1, **more):
    """One row is traced with no symbolic size, in half the time. The processes below use two."""
    return graph_backend.capture(model, lambda n: torch.rand(n, 2), [size], compiler="fx", **more)


def limit_of(graphs):
    return graphs(torch.full((1, 2), 99.0))[0, 0].item()


def assert_follows_the_limit(value, holders, place):
    source = program(value, holders, place)
    extra_key = "mine" if UNCHECKED & {value, place} else None
    with tempfile.TemporaryDirectory() as name:
        before = graph_backend.stats()
        for limit in (6, 8, 6):
            with started(name, source, limit) as model:
                graphs = capture(model, cache_dir=Path(name, "cache"), extra_key=extra_key)
                assert limit_of(graphs) == limit
    counted = {name: count - before[name] for name, count in graph_backend.stats().items()}
    assert (counted["compiles"], counted["hits"], counted["damaged"]) == (2, 1, 0)
    assert counted["eager_calls"] == 0


@pytest.mark.parametrize(
    ("value", "holders", "place"),
    [
        *((value, [], "attribute") for value in VALUES),
        *(("int", [holder], "attribute") for holder in HOLDERS),
        *(("int", [], place) for place in PLACES),
    ],
    ids=str,
)
def test_each_kind_of_value_and_place(value, holders, place):
    assert_follows_the_limit(value, holders, place)


STARTS = """
    import datetime, functools, json, os, pathlib, sys, torch, graph_backend, library
    limit, extra_key = int(sys.argv[1]), None
    class Model(library.Base):
        def forward(self, x):
            return x.clamp(max={limit})
    model = Model()
    {setup}
    graphs = graph_backend.capture(
        model, lambda n: torch.rand(n, 2), [2], compiler="fx", extra_key=extra_key
    )
    print(json.dumps([graphs(torch.full((2, 2), 99.0))[0, 0].item(), graph_backend.stats()]))
    """


@pytest.fixture
def start(tmp_path):
    """Runs a program as a process, with `library` installed."""
    (site := tmp_path / "site-packages").mkdir()
    write(site / "library.py", LIBRARY)

    def run(limit, found, setup="", **how):
        program = write(tmp_path / "program.py", STARTS.format(limit=found, setup=setup))
        return script(program, limit, env={"PYTHONPATH": site}, cwd=tmp_path, **how)

    return run


@pytest.mark.parametrize(
    ("found", "setup"),
    [
        ("self.eos_token_id", "model.eos_token_id = limit"),
        ("torch.get_num_threads()", "torch.set_num_threads(limit)"),
        (
            "6 + 2 * transformers.utils.is_peft_available()",
            "import transformers; os.makedirs(f'{limit}/peft', exist_ok=True); "
            "pathlib.Path(f'{limit}/peft/__init__.py').write_text('__version__ = \"1.0\"'); "
            "sys.path += ['8'] * (limit == 8); transformers.utils.is_peft_available.cache_clear()",
        ),
        ("self.table[0, 0]", "model.table = {(0, 0): limit, (0, 1): 0}"),
        ("self.helper()", "library.Base.helper = lambda self, limit=limit: limit"),
        (
            "torch.nn.GELU()(x).size(0) + 4",
            "torch.nn.functional.gelu = eval(f'lambda x, **_: x.new_ones({limit - 4})')",
        ),
    ],
)
def test_what_can_be_described_needs_no_trace(start, found, setup):
    assert [start(limit, found, setup).json[0] for limit in (6, 8)] == [6, 8]
    assert start(8, found, setup, prelude=NO_BUILDING).json[0] == 8


@pytest.mark.parametrize(
    ("found", "setup", "reason"),
    [
        (
            "get()",
            "given = [limit]; get = functools.cache(lambda: given.pop()); get()",
            "has results in a functools cache",
        ),
        (
            "int(pathlib.Path('limit').read_text())",
            "pathlib.Path('limit').write_text(str(limit)); extra_key = datetime.datetime.min",
            "program.py:6 calls open",
        ),
        (
            "self.it[0]",
            "model.it = memoryview(bytes([limit])); extra_key = 'it'",
            "model.it is a builtins.memoryview",
        ),
    ],
)
def test_what_cannot_is_traced_but_not_compiled_again(start, found, setup, reason):
    assert [start(limit, found, setup).json[0] for limit in (6, 8)] == [6, 8]
    again = start(8, found, setup)
    limit, stats = again.json
    assert (limit, stats["hits"], stats["traces"], stats["pieces_compiled"]) == (8, 1, 1, 0)
    assert again.err.count("is traced at each start") == again.err.count(reason) == 1


@pytest.mark.parametrize(
    ("edited", "source"),
    [
        ("library.py", "def limit():\n    return {}"),
        ("constants.py", "TABLE = dict(limit={})"),
    ],
)
def test_an_edit_to_an_installed_library(start, tmp_path, edited, source):
    library = "import constants\ndef limit():\n    return constants.TABLE['limit']\n"
    for limit in (6, 8):
        write(tmp_path / "site-packages/constants.py", "")
        write(tmp_path / "site-packages/library.py", textwrap.dedent(LIBRARY) + library)
        with (tmp_path / "site-packages" / edited).open("a") as file:
            file.write(source.format(limit))
        got, stats = start(0, "library.limit()").json
        assert (got, stats["traces"], stats["damaged"]) == (limit, 1, 0)


def test_an_extra_key_of_any_kind_counts(counts, caplog):
    for day in (1, 2, 1):
        capture(torch.sin, extra_key=datetime.datetime(2020, 1, day))
    assert (counts("compiles"), counts("traces")) == (2, 2)
    capture(torch.sin, extra_key=iter([]))
    assert "extra_key is a builtins.list_iterator" in caplog.text


def test_an_operator_that_is_traced_through():
    limits = [6]
    with torch.library._scoped_library("key_tests", "DEF") as library:
        library.define("limited(Tensor x) -> Tensor")
        library.impl("limited", lambda x: x.clamp(max=limits[0]), "CompositeImplicitAutograd")
        for limits[0] in (6, 8):
            graphs = capture(lambda x: torch.ops.key_tests.limited(x), extra_key="its code")
            assert limit_of(graphs) == limits[0]
        with pytest.raises(GraphError, match="traced through its own code"):
            capture(lambda x: torch.ops.key_tests.limited(x))


def test_a_counter_that_a_graph_would_freeze_is_refused():
    counter = iter(range(6, 99))
    with pytest.raises(GraphError, match="computes otherwise at each call"):
        capture(lambda x: x.clamp(max=next(counter)), extra_key="the counter")


def test_so_is_one_in_an_array():
    class Model(torch.nn.Module):
        def forward(self, x):
            self.calls[0] += 1
            return x.clamp(max=int(self.calls[0]) + 5)

    model = Model()
    model.calls = bytearray(1)
    with pytest.raises(GraphError, match=r"changes model\.calls in place"):
        capture(model)


def test_padding_is_decided_again_for_an_entry_that_was_found_by_its_trace(tmp_path, counts):
    def model(x):
        return x * (x.shape[0] if (tmp_path / "mixes").exists() else 2)

    assert capture(model, 2, extra_key="mixes")(torch.ones(1, 2)).tolist() == [[2, 2]]
    (tmp_path / "mixes").touch()
    with pytest.raises(GraphError, match="cannot be padded"):
        capture(model, 2, extra_key="mixes")(torch.ones(1, 2))
    assert counts("hits") == 1


def test_stock_models_need_no_trace(tmp_path):
    vision = {"vit": TINY | {"image_size": 32}, "resnet": {"hidden_sizes": [8], "depths": [1]}}
    families = {"bert": TINY, "llama": TINY, **vision}
    for family, sizes in families.items():
        one_layer = {} if family == "resnet" else {"num_hidden_layers": 1}
        config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes | one_layer)
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path / family)
    program = write(
        tmp_path / "program.py",
        """
        import json, sys, torch, transformers, graph_backend
        def inputs(n):
            if model.main_input_name == "pixel_values":
                return torch.rand(n, 3, 32, 32)
            return torch.randint(100, (n, 5)), torch.ones(n, 5, dtype=torch.long)
        for family in sys.argv[1:]:
            model = transformers.AutoModel.from_pretrained(family)
            # The second capture comes after a trace in one start, and after none in the other.
            for sizes in ([2], [3]):
                graph_backend.capture(model, inputs, sizes, compiler="fx")
        print(json.dumps(graph_backend.stats()))
        """,
    )
    assert "traced at each start" not in script(program, *families, cwd=tmp_path).ok().err
    # In the other order, so that no key depends on the models that were loaded before.
    warm = script(program, *reversed(families), cwd=tmp_path, prelude=NO_BUILDING)
    assert warm.json["hits"] == 2 * len(families)


def test_changes_after_capture_to_a_class_a_closure_or_a_set_are_refused():
    shift = 0

    class Model(torch.nn.Module):
        limit, made = 6, 0

        def forward(self, x):
            return x.clamp(max=self.limit + shift + len(self.extras))

    def shifted():
        nonlocal shift
        shift = 1

    model = Model()
    model.extras = set()
    for change in (lambda: setattr(Model, "limit", 8), shifted, lambda: model.extras.add(1)):
        graphs = capture(model)
        Model.made += 1  # no forward pass reads it
        assert limit_of(graphs) == Model.limit + shift
        change()
        with pytest.raises(GraphError, match="changed after capture"):
            limit_of(graphs)
