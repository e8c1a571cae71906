import json

import pytest
import vllm
from support.processes import cli, fresh, write
from vllm.engine.arg_utils import EngineArgs

from graph_backend import GraphError
from graph_backend.vllm_plugin import configuring

ON = {"enable_graph_mode": True}
HOST = "graph_backend.vllm_plugin.cpu_platform.worker.CpuWorker"


def configured(model, additional_config, **more):
    return EngineArgs(
        str(model), additional_config=additional_config, **more
    ).create_engine_config()


def test_our_keys_are_taken_and_the_others_left(llama):
    given = {
        "torchair_graph_config": {"enabled": "True", "graph_batch_sizes": [2]},
        "other": {"a": 1},
    }
    before = json.dumps(given)
    config = configured(llama, given, max_num_seqs=4)
    config.__post_init__()  # vLLM does this again for copies
    assert (config.additional_config, json.dumps(given)) == ({"other": {"a": 1}}, before)
    assert configuring.config_of(config).batch_sizes == (2, 4)
    assert config.parallel_config.worker_cls == configuring.WORKERS + HOST.replace(".", ":")


@pytest.mark.parametrize("given", [{}, {"enable_graph_mode": "false"}])
def test_without_the_switch_nothing_changes(llama, given):
    config = configured(llama, given)
    assert config.parallel_config.worker_cls == HOST
    with pytest.raises(GraphError, match="the graph worker needs enable_graph_mode"):
        configuring.config_of(config)
    assert config.compilation_config.mode.name != "NONE"


@pytest.mark.parametrize(
    ("given", "more", "message"),
    [
        (ON, {"enforce_eager": True}, "both on"),
        (ON, {"enable_prompt_embeds": True}, "does not support multimodal or embedded"),
        (ON | {"graph_compiler": "tvm"}, {}, "one of auto"),
    ],
)
def test_refusals(llama, given, more, message):
    with pytest.raises((GraphError, ValueError), match=message):
        configured(llama, given, **more)


def test_the_users_capture_sizes_are_respected_and_the_hash_stays_the_same(llama):
    sizes = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [3, 5]}}
    first = configured(llama, ON, **sizes)
    assert configuring.config_of(first).batch_sizes == (3, 5)
    second = configured(llama, ON | {"graph_no_compile": True}, **sizes)
    assert first.compile_factors() == second.compile_factors()


def test_the_key_holds_the_variables_that_vllm_names_but_not_a_pods_own(llama, monkeypatch):
    from graph_backend.vllm_plugin.identity import ingredients

    before = ingredients(config := configured(llama, ON), rank=0)
    monkeypatch.setenv("VLLM_P2P_SIDE_CHANNEL_HOST", "another-pod")
    monkeypatch.setenv("VLLM_ASCEND_TRACE_RECOMPILES", "1")
    assert ingredients(config, rank=0) == before
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert ingredients(config, rank=0) != before


@pytest.mark.parametrize("version", ["0.23.0", "0.35.0", "0.36.0"])
def test_with_the_switch_off_no_setting_is_read(llama, monkeypatch, caplog, version):
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.setenv("GRAPH_CACHE_NO_COMPILE", "perhaps")
    given = {
        "torchair_graph_config": {"enabled": False, "enable_multistream_shared_expert": False},
        "graph_compiler": "tvm",
    }
    assert configured(llama, given).additional_config == given
    assert not [record for record in caplog.records if record.name == "graph_backend"]


@pytest.mark.parametrize("version", ["0.23.0", "0.36.0"])
def test_on_a_cpu_another_vllm_starts_as_it_would_without_us(llama, monkeypatch, caplog, version):
    monkeypatch.setattr(vllm, "__version__", version)
    config = configured(llama, ON | {"other": 1})
    assert (config.parallel_config.worker_cls, config.additional_config) == (HOST, {"other": 1})
    assert caplog.text.count(f"needs vLLM 0.35, and {version} is installed") == 1
    with pytest.raises((GraphError, ValueError), match=r"graph_no_compile .* needs vLLM 0\.35"):
        configured(llama, ON | {"graph_no_compile": True})


@pytest.fixture
def with_vllm_ascend(tmp_path):
    """The entry points of an installed vllm-ascend."""
    (record := tmp_path / "site/vllm_ascend-1.dist-info").mkdir(parents=True)
    write(record / "METADATA", "Name: vllm-ascend\nVersion: 1\n")
    write(
        record / "entry_points.txt",
        """
        [vllm.platform_plugins]
        ascend = vllm_ascend:register
        [vllm.general_plugins]
        ascend_model = vllm_ascend:register
        """,
    )
    write(
        tmp_path / "site/vllm_ascend.py",
        """
        from vllm.platforms.interface import UnspecifiedPlatform
        class Platform(UnspecifiedPlatform): ...
        def register(): return "vllm_ascend.Platform"
        """,
    )
    return {"PYTHONPATH": tmp_path / "site"}


def test_the_host_platform_yields_to_any_other(with_vllm_ascend):
    program = "import vllm.platforms; print(type(vllm.platforms.current_platform).__module__)"
    assert fresh("-c", program, env=with_vllm_ascend).ok().out.split()[-1] == "vllm_ascend"


def test_an_allowlist_that_drops_plugins(with_vllm_ascend, llama):
    done = cli("doctor", env=with_vllm_ascend | {"VLLM_PLUGINS": "ascend"})
    assert done.code == 1
    assert "VLLM_PLUGINS=ascend,ascend_graph,ascend_model" in done.out
    refused = cli("warm", "--engine", "vllm", "--model", llama, env={"VLLM_PLUGINS": "ascend"})
    assert "VLLM_PLUGINS=ascend,ascend_graph" in refused.refusal(2)


def test_warm_names_a_library_that_vllm_lacks(llama):
    absent = "import runpy, sys; sys.modules['modelscope'] = None; "
    program = absent + "runpy.run_module('graph_backend.cli', run_name='__main__')"
    command = "-c", program, "warm", "--engine", "vllm", "--model", llama
    done = fresh(*command, env={"VLLM_USE_MODELSCOPE": "true"})
    assert "install modelscope" in done.err.splitlines()[-1]
    assert "Traceback" not in done.err


def test_names_of_vllms_whose_loss_would_raise_nothing():
    from vllm.model_executor.layers.attention import Attention
    from vllm.platforms.interface import Platform
    from vllm.utils.torch_utils import LayerName

    from graph_backend.compilers.source import literal
    from graph_backend.graphs.key.exemptions import for_class
    from graph_backend.vllm_plugin.identity import EXEMPTIONS

    assert hasattr(Platform, "apply_config_platform_defaults")
    assert eval(literal(LayerName("layer"))).value == "layer"
    assert "kv_cache" in for_class(Attention, EXEMPTIONS)
