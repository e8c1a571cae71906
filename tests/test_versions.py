"""Beside releases that are too old, newer than those tested, or broken."""

import json
import re

import pytest
from support import caches
from support.processes import CLI, FORKED_PROGRAMS, cli, fresh, script, write

from graph_backend import _versions
from graph_backend.settings import additional_config
from graph_backend.vllm_plugin import switch

CALLS = {
    "capture": "graph_backend.capture(torch.sin, torch.ones, [2], compiler='fx')",
    "torch.compile": "torch.compile(torch.sin, backend='ascend_graph')",
    "runner": "graph_backend.ModelRunner(sys.argv[1])",
}


def error_of(call, folder, model, run=script, **how):
    program = f"""
        import sys, torch, graph_backend
        try:
            {call}
        except graph_backend.GraphError as error:
            assert error.__cause__ is None
            print(error)
    """
    return run(write(folder / "program.py", program), model, **how).ok().out


def installed(folder, name, version, source=None):
    """The variables of a process that finds this release first."""
    (record := folder / f"site/{name}-{version}.dist-info").mkdir(parents=True)
    write(record / "METADATA", f"Name: {name}\nVersion: {version}\n")
    if source:
        write(folder / f"site/{name}.py", source)
    return {"PYTHONPATH": folder / "site"}


def findings(done):
    return {each["name"]: each for each in json.loads(done.out)["checks"]}


@pytest.mark.parametrize("call", CALLS)
def test_an_older_torch_is_named_at_once(call, tmp_path, llama):
    prelude = "import torch; torch.__version__ = '2.9.0+cpu'"
    error = error_of(CALLS[call], tmp_path, llama, prelude=prelude)
    assert "torch 2.10 or later is needed, and 2.9.0+cpu is installed" in error


def test_with_an_older_torch_the_caches_commands_work(tmp_path, cache, llama):
    env = installed(tmp_path, "torch", "2.8.0", "__version__ = '2.8.0'")
    caches.publish(cache, "a")
    assert len(fresh(*CLI, "list", "--json", env=env).json) == 1
    assert "torch 2.10 or later" in fresh(*CLI, "warm", "--model", llama, env=env).refusal()
    found = findings(cli("doctor", "--json", env=env).ok())
    assert found["cache commands"]["status"] == "ok"
    for part in ("torch.compile and capture", "runner"):
        assert "torch 2.10 or later" in found[part]["detail"]


def test_an_older_transformers_stops_only_the_runner(tmp_path, llama):
    env = installed(tmp_path, "transformers", "4.57.1")
    assert "transformers 5.5.4 or later" in cli("warm", "--model", llama, env=env).refusal()
    assert not error_of(CALLS["capture"], tmp_path, llama, env=env)
    found = findings(cli("doctor", "--json", env=env, prelude=FORKED_PROGRAMS).ok())
    assert found["torch.compile and capture"]["status"] == "ok"
    assert "transformers 5.5.4 or later" in found["runner"]["detail"]


@pytest.mark.parametrize(
    ("library", "loss"),
    [
        ("torch", "import torch.fx.experimental.proxy_tensor as m; del m.make_fx"),
        ("torch", "import torch._dynamo.source as m; del m.ConstantSource"),
        ("torch", "import torch._subclasses as m; m.FakeTensorMode = lambda: None"),
        ("transformers", "from transformers import AutoConfig; del AutoConfig.from_pretrained"),
    ],
)
def test_a_name_that_is_gone(library, loss, tiny):
    line = cli("warm", *tiny, prelude=loss).refusal()
    assert line.startswith(f"error: {library} ")
    assert line.endswith(f"{_versions.NEWEST[library]}, the newest that it was tested with")


def test_a_name_that_is_gone_when_we_are_imported(tmp_path, llama):
    call = f"del torch._C._DisableAutocast; {CALLS['capture']}"
    error = error_of(call, tmp_path, llama, run=fresh)
    assert re.search(f"_DisableAutocast.* install torch {_versions.NEWEST['torch']}", error)


def test_a_models_own_mistake_is_not_blamed_on_torch(tmp_path, llama):
    call = "graph_backend.capture(lambda x: torch.nothing(x), torch.ones, [2])"
    program = write(tmp_path / "program.py", f"import torch, graph_backend\n{call}")
    assert "TraceError: cannot trace" in script(program).err


@pytest.mark.parametrize(("version", "warnings"), [("2.11.0a0+git1", 0), ("3.0.0", 1)])
def test_only_a_newer_torch_than_was_tested_gets_a_warning(version, warnings, tiny):
    done = cli("explain", *tiny, prelude=f"import torch; torch.__version__ = {version!r}").ok()
    assert done.err.count(f"not been run with torch {version}") == warnings


VLLM = """
    import dataclasses, sys, types

    class Platform:
        device_type = "npu"

        @classmethod
        def check_and_update_config(cls, vllm_config):
            return vllm_config.additional_config

    __version__ = {version!r}
    settings = sys.modules["vllm_ascend.ascend_config"] = types.ModuleType("settings")
    if __version__.startswith(("0.9", "0.11")):
        settings.TorchairGraphConfig = object
    if __version__.startswith(("0.3", "1.")):
        settings.AscendConfig = dataclasses.make_dataclass("AscendConfig", [])
    platforms = sys.modules["vllm.platforms"] = types.SimpleNamespace(current_platform=Platform())
"""
ENGINE = """
    import json, sys, types, vllm
    from graph_backend import vllm_plugin

    vllm_plugin.register()
    config = types.SimpleNamespace(additional_config=json.loads(sys.argv[1]))
    seen = vllm.Platform.check_and_update_config(config)
    heavy = {"torch", "pydantic", "psutil", "graph_backend.settings"} & set(sys.modules)
    print(json.dumps([seen, sorted(heavy)]))
"""
OFF = {"torchair_graph_config": {"enabled": False, "enable_multistream_shared_expert": False}}
VENDORS_OWN = {"torchair_graph_config": {"enabled": True}}


@pytest.mark.parametrize(
    ("version", "given", "seen", "warnings"),
    [
        *((version, OFF, OFF, 0) for version in ("0.9.1", "0.13.0", "0.23.0", "dev")),
        *((version, OFF, {}, 0) for version in ("0.30.0", "0.35.0", "1.0.0")),
        ("0.11.0", VENDORS_OWN, VENDORS_OWN, 1),
    ],
)
def test_what_vllm_ascend_sees_of_a_configuration(version, given, seen, warnings, tmp_path):
    env = installed(tmp_path, "vllm", version, VLLM.format(version=version))
    done = fresh(write(tmp_path / "engine.py", ENGINE), json.dumps(given), env=env)
    assert (done.json[0], len(done.err.splitlines())) == (seen, warnings)
    # A switch that is on reads the settings, to see whether compiling is ruled out.
    assert done.json[1] == (["graph_backend.settings", "pydantic"] if warnings else [])


def test_the_plugin_knows_the_keys_of_the_settings():
    assert {key.partition(".")[0] for key in additional_config.KEYS} == set(switch.KEYS)


def test_warming_a_vllm_that_is_not_served(tmp_path, llama):
    env = installed(tmp_path, "vllm", "0.36.0")
    refused = cli("warm", "--engine", "vllm", "--model", llama, env=env).refusal()
    assert "needs vLLM 0.23, 0.30 or 0.35, and 0.36.0 is installed" in refused
    found = findings(cli("doctor", "--json", env=env, prelude=FORKED_PROGRAMS).ok())
    assert "caches only kernels" in found["vllm"]["detail"]
