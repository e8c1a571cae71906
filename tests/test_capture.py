"""`capture` with a graph for each of some batch sizes."""

import cProfile
import functools
import shutil
import statistics

import pytest
import sympy
import torch
from support.processes import cli
from torch import nn
from torch.testing import assert_close

import graph_backend
from graph_backend import GraphError
from graph_backend.compilers.fx import FxCompiler


class Net(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))
        self.scale = 2.0

    def forward(self, x, shift=None):
        for layer in self.layers:
            x = opaque(layer(x).tanh())
        return x * self.scale if shift is None else x + shift


@torch.library.custom_op("capture_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


opaque.register_fake(torch.empty_like)


def rows(size):
    return (torch.randn(size, 8),)


def capture(model, make_inputs=rows, sizes=(1, 2, 4), compiler="fx", **more):
    return graph_backend.capture(model, make_inputs, sizes, compiler=compiler, **more)


def stored_in(cache):
    return b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8)

    def forward(self, x, ids):
        return (x * self.table(ids)).softmax(-1)


def with_ids(size):
    return *rows(size), torch.arange(size)


@pytest.fixture(scope="module")
def built_natively(tmp_path_factory):
    capture(Gated(), with_ids, [4], "auto", cache_dir=(folder := tmp_path_factory.mktemp("native")))
    return folder


@pytest.fixture
def native(built_natively, cache):
    """The test's cache starts with native code for `Gated` at size 4, which is slow to build."""
    shutil.copytree(built_natively, cache)


@pytest.fixture(scope="module")
def shifted(tmp_path_factory):
    return capture(Net(), lambda n: (*rows(n), 1.0), cache_dir=tmp_path_factory.mktemp("shifted"))


def test_every_size_is_served_from_one_trace(counts):
    graphs = capture(model := Net())
    for size in range(1, 5):
        [x] = rows(size)
        assert_close(graphs(x), model(x))
    assert (counts("traces"), counts("compiles"), counts("misses")) == (1, 3, 3)


def test_a_repeated_layer_compiles_once(counts):
    capture(Net(layers=12), sizes=[2])
    assert counts("pieces_compiled") == 2


def test_the_model_is_not_called_while_serving():
    graphs = capture(Net())
    with cProfile.Profile() as profile:
        assert graphs(*rows(2)).shape == (2, 8)
    assert Net.forward.__code__ not in [entry.code for entry in profile.getstats()]


def test_other_weights_hit_and_are_never_stored(counts, cache):
    capture(Net())
    graphs = capture(tuned := Net())
    [x] = rows(3)
    assert_close(graphs(x), tuned(x))
    assert (counts("hits"), counts("compiles")) == (3, 3)
    assert tuned.layers[0].weight.detach().numpy().tobytes()[:32] not in stored_in(cache)


@pytest.mark.parametrize(
    "update",
    [
        lambda model: model.layers[0].weight.data.mul_(2),
        lambda model: setattr(model.layers[0].weight, "data", torch.randn(8, 8)),
        lambda model: model.load_state_dict(Net().state_dict(), assign=True),
        lambda model: model.layers.__setitem__(1, nn.Linear(8, 8)),
    ],
)
def test_weights_updated_after_capture_are_used(update):
    graphs = capture(model := Net())
    update(model)
    [x] = rows(2)
    assert_close(graphs(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "scale", 3.0),
        lambda model: model.double(),
        lambda model: model.eval(),
        lambda model: model.layers.append(nn.Linear(8, 8)),
        lambda model: model.layers[0].register_forward_hook(lambda *call: call[-1] * 2),
    ],
)
def test_other_changes_are_refused_after_capture_and_miss_before_it(change, counts):
    graphs = capture(model := Net(), sizes=[2])
    change(model)
    with pytest.raises(GraphError, match="changed after capture"):
        graphs(*rows(2))
    x = torch.randn(2, 8, dtype=model.layers[0].weight.dtype)
    assert_close(capture(model, lambda size: (x[:size],), [2])(x), model(x))
    assert (counts("hits"), counts("damaged")) == (0, 0)


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(2, 8, dtype=torch.float64), 1.0),
        (torch.ones(2, 9), 1.0),
        (torch.ones(5, 8), 1.0),
        (torch.ones(0, 8), 1.0),
        (torch.ones(2, 8), 2.0),
        (torch.ones(2, 8), 1),
        (torch.ones(2, 8), None),
        (torch.ones(2, 8),),
        (None, 1.0),
    ],
)
def test_other_arguments_get_a_clear_error(arguments, shifted):
    with pytest.raises(GraphError, match=r"were given|fits none"):
        shifted(*arguments)


def test_arguments_with_two_batch_sizes_are_shown():
    graphs = capture(torch.add, lambda size: rows(size) * 2, [4])
    with pytest.raises(GraphError, match=r"\[batch, 8\].* given .*\[1, 8\].*\[3, 8\]"):
        graphs(*rows(1), *rows(3))


def test_native_graphs_take_any_strides_and_report_a_bad_index(native):
    graphs = capture(model := Gated(), with_ids, [4], "inductor")
    for x in (torch.randn(8, 4).T, torch.randn(8).expand(4, 8), torch.randn(4, 16)[:, ::2]):
        assert_close(graphs(x, torch.arange(4)), model(x, torch.arange(4)))
    with pytest.raises((RuntimeError, IndexError), match="out of"):
        graphs(x, torch.arange(4) + 8)


def test_torchs_modes_are_checked_for_a_call_that_has_been_served_before(counts, caplog):
    graphs, x = capture(lambda x: x + torch.ones(8), sizes=[2]), torch.ones(2, 8)
    assert graphs(x).dtype == torch.float32
    with torch.autocast("cpu"), pytest.raises(GraphError, match="autocast was off at capture"):
        graphs(x)
    torch.set_default_dtype(torch.float64)
    try:
        assert graphs(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert "while torch's default dtype is not what it was" in caplog.text
    assert (graphs(x).dtype, counts("eager_calls")) == (torch.float32, 1)


def test_padding_is_refused_where_it_would_part_a_written_argument_from_its_alias():
    graphs = capture(lambda a, b: a.add_(1) + b, lambda size: (*rows(size), *rows(size)), [4])
    x = torch.zeros(4, 8)
    assert_close(graphs(x, x[:]), torch.full((4, 8), 2.0))
    with pytest.raises(GraphError, match="argument 0, which shares memory"):
        graphs(x[:3], x[:3])


def test_a_model_that_branches_on_the_batch_size():
    def model(x):
        return x + 1 if x.shape[0] == 1 else x * 2 if x.shape[0] < 4 else x - 1

    graphs = capture(model)
    for size in (1, 2, 4):
        [x] = rows(size)
        assert_close(graphs(x), model(x))
    with pytest.raises(GraphError, match="add 3 to the batch sizes"):
        graphs(*rows(3))


@pytest.mark.parametrize(
    "model", [lambda x: x - x.mean(0), lambda x: x.softmax(0), lambda x: x / x.shape[0]]
)
def test_padding_never_changes_a_result(model):
    graphs = capture(model, lambda size: (torch.zeros(size, 8),))
    [x] = rows(4)
    assert_close(graphs(x), model(x))
    with pytest.raises(GraphError, match="cannot be padded"):
        graphs(x[:3])


def test_nested_arguments_results_and_written_inputs():
    def model(inputs, total):
        total.add_(inputs["x"])
        return {"double": inputs["x"] * 2, "rest": (total.T + 1, None)}

    graphs = capture(model, lambda size: ({"x": torch.ones(size, 8)}, torch.zeros(size, 8)))
    x, ours, theirs = torch.randn(3, 8), torch.ones(3, 8), torch.ones(3, 8)
    assert_close(graphs({"x": x}, ours), model({"x": x}, theirs))
    assert_close(ours, theirs)


def test_capturing_leaves_buffers_alone():
    model = nn.BatchNorm1d(8)
    graphs = capture(model, sizes=[4])
    assert model.num_batches_tracked == 0
    assert not model.running_mean.any()
    graphs(*rows(4))
    assert model.num_batches_tracked == 1


def test_state_in_python_attributes_is_refused():
    class Counter(Net):
        def forward(self, x):
            self.scale += 1
            return x * self.scale

    with pytest.raises(GraphError, match=r"forward changes model\.scale"):
        capture(Counter())


def test_control_flow_on_values_names_the_line():
    with pytest.raises(GraphError, match=r"test_capture.py:\d+ depends on a tensor's values"):
        capture(lambda x: x if x.sum() > 0 else -x)


def test_a_wrong_graph_is_raised_and_not_published(monkeypatch):
    load = FxCompiler.load

    def off_by_one(self, files):
        piece = load(self, files)
        return lambda *inputs: [output + 1 for output in piece(*inputs)]

    monkeypatch.setattr(FxCompiler, "load", off_by_one)
    with pytest.raises(GraphError, match="disagrees with eager"):
        capture(Net())
    assert cli("list", "--json").json == []


def test_one_added_size_is_built_and_the_extra_key_counts(counts):
    capture(Net(), sizes=[1, 2])
    capture(Net(), sizes=[1, 2, 4])
    assert (counts("hits"), counts("compiles")) == (2, 3)
    capture(Net(), sizes=[1], extra_key={"table": "v2"})
    assert (counts("hits"), counts("compiles")) == (2, 4)


def test_without_a_cxx_compiler(native, monkeypatch, caplog, counts):
    monkeypatch.setenv("CXX_COMPILER", "no-such-compiler")
    capture(model := Gated(), with_ids, [4], "auto")
    assert counts("hits") == 1
    assert "without native code" not in caplog.text
    graphs = capture(model, with_ids, [2, 4], "auto")
    assert caplog.text.count("without native code") == 1
    given = with_ids(2)
    assert_close(graphs(*given), model(*given))
    with pytest.raises(GraphError, match="no C\\+\\+ compiler"):
        capture(model, with_ids, [2], "inductor")


def test_a_failing_cxx_compiler_is_raised(monkeypatch):
    monkeypatch.setenv("CXX_COMPILER", "false")
    with pytest.raises(GraphError, match="false failed"):
        capture(Net(), sizes=[2], compiler="auto")


@pytest.mark.parametrize("copies", [1, 2])
def test_a_change_that_no_key_sees_and_only_several_rows_show(
    copies, cache, tmp_path, monkeypatch, counts
):
    def model(x):
        return x if len(x) == 1 else x * statistics.median([0])

    for scale in (2, 3):
        # Python's library is known by its version alone.
        monkeypatch.setattr(statistics, "sorted", functools.partial(max, [scale]), raising=False)
        if (scale, copies) == (3, 2):  # what replaces a stale entry is just as stale
            layer = shutil.copytree(cache, tmp_path / "layer")
            monkeypatch.setenv("GRAPH_CACHE_READONLY_DIRS", str(layer))
        graphs = capture(model, sizes=[1, 2, 4, 8])
        for size in (2, 4, 8):
            assert_close(graphs(torch.ones(size, 8)), torch.full((size, 8), float(scale)))
    assert (counts("damaged"), counts("hits")) == (3 * copies, 1)


@pytest.mark.parametrize("uses_sympy", [False, True])
def test_sympy_is_watched_only_where_the_model_calls_it(uses_sympy, cache, caplog):
    def by_size(x):
        return x * (len(x) + 1)

    def by_sympy(x):
        return x * int(sympy.igcd(6, 12))

    by_sympy(1)  # sympy then has a result in a cache, which no key can hold
    capture(by_sympy if uses_sympy else by_size, sizes=[2], extra_key="sympy")
    assert b'"source:sympy' not in stored_in(cache)
    assert uses_sympy or b'"source:' in stored_in(cache)
    assert ("traced at each start" in caplog.text) == uses_sympy
