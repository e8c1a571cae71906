"""What we assume of vllm-ascend, against its real source. No device code runs."""

import ast
import inspect

import pytest
from support import vendor
from support.processes import script, write

from graph_backend.vllm_plugin.workers import GraphWorker


@pytest.fixture(scope="module")
def source():
    return vendor.wheel("vllm-ascend", "0.35.0rc1") / "vllm_ascend"


def methods(path, class_name):
    classes = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef))
    body = next(node for node in classes if node.name == class_name).body
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)}


def parameters(method):
    return [argument.arg for argument in method.args.args[1:]]


def test_each_method_that_we_override_has_our_signature(source):
    theirs = methods(source / "worker/worker.py", "NPUWorker")
    ours = {name: value for name, value in vars(GraphWorker).items() if inspect.isfunction(value)}
    assert ours.keys() - theirs.keys() == {"graph_report"}
    for name in ours.keys() & theirs.keys():
        given = inspect.signature(ours[name]).parameters.values()
        named = [each.name for each in given if each.kind is each.POSITIONAL_OR_KEYWORD]
        assert named[1:] == parameters(theirs[name])
    assert "capture_model()" in ast.unparse(theirs["compile_or_warm_up_model"])
    assert "self.device =" in ast.unparse(theirs["init_device"])


def test_what_we_call_is_inherited_or_there(source):
    from vllm.v1.worker import gpu_worker

    assert "Worker as GPUWorker" in (source / "worker/worker.py").read_text()
    assert list(inspect.signature(gpu_worker.Worker.get_model).parameters) == ["self"]
    platform = methods(source / "platform.py", "NPUPlatform")
    for hook in ("apply_config_platform_defaults", "check_and_update_config"):
        assert parameters(platform[hook]) == ["vllm_config"]
        assert ast.unparse(platform[hook].decorator_list[0]) == "classmethod"
    for hook in ("opaque_attention_op", "use_custom_op_collectives"):
        assert ast.unparse(platform[hook].body[-1]) == "return True"


def test_its_config_refuses_our_keys_and_accepts_what_we_pass_on(source, llama, tmp_path):
    (tmp_path / "vllm_ascend").symlink_to(source)
    program = write(
        tmp_path / "program.py",
        """
        import sys, unittest.mock
        from vllm.engine.arg_utils import EngineArgs
        from graph_backend.vllm_plugin import configuring

        given = {
            "enable_graph_mode": True,
            "torchair_graph_config": {"graph_batch_sizes": [2]},
            "enable_cpu_binding": False,
        }
        config = EngineArgs(sys.argv[1], additional_config=given).create_engine_config()
        configuring._replace_compilation(config, "npu")
        sys.modules["torch_npu"] = unittest.mock.MagicMock(__spec__=unittest.mock.Mock())
        from vllm_ascend.ascend_config import init_ascend_config

        assert init_ascend_config(config).enable_cpu_binding is False
        config.additional_config = given | {"refresh": True}
        try:
            init_ascend_config(config)
        except ValueError as error:
            print("REFUSED", " ".join(str(error).split()))
        """,
    )
    assert "enable_graph_mode" in script(program, llama).ok().out.partition("REFUSED")[2]


def test_on_an_npu_the_platform_captures_full_decode_graphs_of_our_sizes(llama):
    from vllm.engine.arg_utils import EngineArgs

    from graph_backend.vllm_plugin import configuring

    arguments = EngineArgs(
        str(llama), additional_config={"enable_graph_mode": True}, max_num_seqs=6
    )
    compilation = (config := arguments.create_engine_config()).compilation_config
    configuring._replace_compilation(config, "npu")
    assert (compilation.mode.name, compilation.cudagraph_mode.name) == ("NONE", "FULL_DECODE_ONLY")
    assert compilation.cudagraph_capture_sizes == [1, 2, 4, 6]
    assert configuring.settings_of(config, "npu").compiler == "npugraph_ex"
