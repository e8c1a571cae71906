import vllm
from support.engine_models import edit_config
from support.leaks import MARK, leaks, stored_and_shipped
from support.models import save_tiny
from support.processes import cli
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs

from graph_backend.cache.key import GraphKey
from graph_backend.vllm_plugin import factors


def test_enumerated_settings_stay_readable_and_others_stay_apart(llama):
    def ingredients(**additional):
        config = EngineArgs(str(llama), additional_config=additional).create_engine_config()
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        return GraphKey(factors.named("vllm", factors.of_config(config))).ingredients

    plain = ingredients()
    assert plain["vllm.compilation.cudagraph_mode"] == "choice FULL_DECODE_ONLY"
    assert plain["vllm.compilation.compile_cache_save_format"] == "choice binary"
    assert plain["vllm.version"] == f'"{vllm.__version__}"'
    values = [None, {}, {"a": None}, {"a.b": 1}, {"a": {"b": 1}}, {1: 1}, {"1": 1}, "a", "b"]
    keys = [plain, *(ingredients(setting=value) for value in values)]
    assert len(set(map(str, keys))) == len(keys)


def test_no_setting_or_variable_is_stored_or_explained_in_the_clear(cache, tmp_path):
    edit_config(model := save_tiny(tmp_path / "model", "qwen3"), hub_token=MARK)

    def start(command, secret, *more):
        settings = f'{{"token": "{secret}", "logins": {{"{secret}": 1}}, "unset": null}}'
        options = ["--engine", "vllm", "--model", model, "--compiler", "fx", "--batch-sizes", 2]
        env = {"VLLM_ASCEND_LOGIN": secret, "VLLM_USE_LAYERNAME": 0}
        return cli(command, *options, *more, "--", "--additional-config", settings, env=env).ok()

    start("warm", MARK)
    explained = start("explain", f"{MARK}2", "--verbose").out
    assert "vllm.additional_config.token changed" in explained
    assert "env.VLLM_ASCEND_LOGIN changed" in explained
    assert not leaks(stored_and_shipped(cache, tmp_path) | {"explain": explained})
