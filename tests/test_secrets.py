"""Only what is known to be harmless is stored or logged in the clear."""

import json
import os
import shutil

import pytest
import torch
from support import caches
from support.leaks import MARK, PIN, leaks, stored_and_shipped
from support.processes import NO_BUILDING, cli, script, write

import graph_backend
from graph_backend.cache.key import digest, digest_json
from graph_backend.cache.layered import Cache

PROGRAM = """
    import enum, json, os, pathlib, sys, types
    import torch
    import graph_backend

    class Level(enum.Enum):
        HIGH = "Zq7x-enum"

    class Name(str):
        pass

    @torch.library.custom_op("planted::shift", mutates_args=())
    def shift(x: torch.Tensor, by: str) -> torch.Tensor:
        return x + len(by)

    shift.register_fake(lambda x, by: torch.empty_like(x))
    GLOBAL = "Zq7x-global"

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.password, self.hexadecimal = os.environ["PASSWORD"], "Zq7x".encode().hex() * 4
            self.raw, self.buffer, self.name = b"Zq7x", bytearray(b"Zq7x"), Name("Zq7x")
            self.path, self.level = pathlib.Path("/Zq7x"), Level.HIGH
            self.nested = {"login": ["Zq7x", ("Zq7x",), {"Zq7x"}], "Zq7x-key": 1}
            self.options = types.SimpleNamespace(token="Zq7x", width=int(os.environ["WIDTH"]))
            self.name_or_path = "https://me:Zq7x@host/model?signature=Zq7x"

        def forward(self, x, how):
            x = torch.nn.functional.gelu(x, approximate="tanh") + len(os.environ["TOKEN"])
            torch._assert_async(x.isfinite().all(), "Zq7x-message")
            x = shift(shift(x, self.password), GLOBAL) * len(how["Zq7x"])
            return {"Zq7x": x.sin(), "texts": (self.password, how["Zq7x"], "Zq7x-literal")}

    def inputs(rows):
        return torch.ones(rows, 3), {"Zq7x": "Zq7x-argument"}

    model, (route, compiler) = Model(), sys.argv[1:]
    if route == "capture":
        keys = [739154, "redis://:Zq7x@host:6379"]
        served = [graph_backend.capture(model, inputs, [2], None, compiler, key) for key in keys]
    else:
        options = {"compiler": compiler}
        served = [torch.compile(model, backend="ascend_graph", options=options, fullgraph=True)]
    with torch.no_grad():
        for each in served:
            got, expected = each(*inputs(2)), model(*inputs(2))
            assert got["texts"] == expected["texts"]
            torch.testing.assert_close(got["Zq7x"], expected["Zq7x"])
    print(json.dumps(graph_backend.stats()))
    """
ENV = {"PASSWORD": MARK, "TOKEN": f"{MARK}-variable", "WIDTH": 3, "VLLM_ASCEND_TRACE_RECOMPILES": 1}


@pytest.mark.parametrize(("route", "compiler"), [("capture", "fx"), ("compile", "fx")])
def test_no_secret_is_stored_shipped_or_logged(route, compiler, cache, tmp_path):
    (tmp_path / MARK).mkdir()
    given = write(tmp_path / MARK / "program.py", PROGRAM), route, compiler
    cold = script(*given, env=ENV)
    warm = script(*given, env=ENV, prelude=NO_BUILDING if route == "capture" else "")
    changed = script(*given, env=ENV | {"PASSWORD": f"{MARK}-other", "WIDTH": 4})
    assert (cold.json["hits"], warm.json["compiles"], changed.json["hits"]) == (0, 0, 0)
    assert (cold.json["eager_calls"], warm.json["traces"]) == (0, 0)
    if route == "capture":
        assert "model.password changed" in changed.err
        assert "model.options.width 3 -> 4" in changed.err
    shown = cli("show", "--verbose", cli("list", "--json").json[0]["id"]).ok().out
    assert "float32[" in shown
    assert "approximate='tanh'" in shown
    printed = {"logs": cold.err + warm.err + changed.err, "show": shown}
    assert not leaks(stored_and_shipped(cache, tmp_path) | printed)


def test_a_computed_string_is_traced_again_but_not_compiled(cache, counts, caplog):
    class Model(torch.nn.Module):
        user = MARK

        def forward(self, x):
            return x.cos(), f"{self.user}:{x.shape[1]}"

    for _ in range(2):
        graphs = graph_backend.capture(Model(), lambda n: torch.ones(n, 3), [1, 2], compiler="fx")
        assert [graphs(torch.ones(rows, 3))[1] for rows in (1, 2)] == [f"{MARK}:3"] * 2
    assert (counts("compiles"), counts("hits")) == (2, 2)
    assert "holds a string that it computes" in caplog.text
    assert not leaks(caches.files(cache) | {"log": caplog.text})


def test_a_failed_assertion_keeps_its_message():
    def model(x):
        torch._assert_async((x >= 0).all(), "x is negative")
        return x.sqrt()

    for _ in range(2):
        with pytest.raises(RuntimeError, match="x is negative"):
            graph_backend.capture(model, torch.ones, [2], compiler="fx")(-torch.ones(2))


def test_values_that_are_hashed_stay_apart(counts):
    keys = [None, "None", 1, "1", 1.0, True, b"1", "a", "b", "\udc80", "\\udc80", digest("'a'")]
    for key in keys * 2:
        graph_backend.capture(torch.sin, torch.ones, [2], compiler="fx", extra_key=key)
    assert (counts("compiles"), counts("hits")) == (len(keys), len(keys))


def test_an_entry_with_clear_text_is_explained_without_it(cache, caplog):
    def capture(password, width):
        model = torch.nn.ReLU()
        model.password, model.user, model.width, model.keys = password, f"{MARK}-user", width, {}
        graph_backend.capture(model, torch.ones, [2], compiler="fx", extra_key=PIN + width)

    capture(MARK, 0)
    [entry] = caches.stored(cache)
    # As earlier releases wrote it.
    ingredients = entry.record.ingredients | {
        "structure": digest(""),
        "extra_key": str(PIN),
        "model.password": repr(MARK),
        "model.user": repr(f"{MARK}-user"),
        f"model.keys.sk_{MARK}": "1",
    }
    reads = {f"value:model.keys.sk_{MARK}()": digest(""), "env:PIN": repr(str(PIN))}
    old = {"ingredients": ingredients, "key": digest_json(ingredients), "reads": reads}
    record = entry.record.model_copy(update=old | {"model": f"s3://me:{MARK}@host"})
    (cache / entry.record.name).unlink()
    Cache(cache).publish(record, entry.read)
    caplog.set_level("INFO", "graph_backend")
    capture(f"{MARK}-new", 1)
    assert "extra_key changed; model.password changed; model.width 0 -> 1" in caplog.text
    assert "model.user" not in caplog.text
    assert str(PIN) not in caplog.text
    assert not leaks({"log": caplog.text})


def test_the_runner_stores_no_secret_of_a_config(tiny, llama, cache, tmp_path):
    config = shutil.copytree(llama, tmp_path / "model") / "config.json"
    stock, options = json.loads(config.read_text()), [*tiny, "--model", config.parent]
    config.write_text(json.dumps(stock | {"hub_token": MARK, "login": {"password": MARK}}))
    cold = cli("warm", *options).ok()
    config.write_text(json.dumps(stock | {"hub_token": f"{MARK}2", "hidden_act": "relu"}))
    explained = cli("explain", *options).ok()
    assert "config.hub_token changed" in explained.out
    assert "config.hidden_act 'silu' -> 'relu'" in explained.out
    printed = {"printed": cold.out + cold.err + explained.out + explained.err}
    assert not leaks(stored_and_shipped(cache, tmp_path) | printed)


def test_a_dicts_key_and_a_numeric_variable_stay_out_of_paths_and_messages(
    cache, counts, caplog, monkeypatch
):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.password = MARK
            self.users = {f"sk_{MARK}": {"table": torch.ones(2), "act": lambda x: x.sin()}}

        def forward(self, x):
            [user] = self.users.values()
            return user["act"](x) + user["table"].sum() + len(os.environ["PIN"])

    monkeypatch.setenv("PIN", str(PIN))
    caplog.set_level("INFO", "graph_backend")
    for _ in range(2):
        graphs = graph_backend.capture(model := Model(), torch.ones, [2], compiler="fx")
    assert counts("hits") == 1
    model.password = f"{MARK}2"
    with pytest.raises(graph_backend.GraphError, match=r"model\.password") as raised:
        graphs(torch.ones(2))
    stored = caches.files(cache)
    assert not leaks(stored | {"log": caplog.text, "error": str(raised.value)})
    assert not any(b"'%d'" % PIN in content for content in stored.values())
