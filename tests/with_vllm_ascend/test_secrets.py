import shutil

import pytest
from support.engine import ON, generate
from support.engine_models import edit_config
from support.leaks import MARK, leaks, stored_and_shipped


@pytest.mark.long
def test_the_engines_folders_hold_no_setting_or_variable(qwen3, cache, tmp_path):
    model = shutil.copytree(qwen3, tmp_path / "model")
    edit_config(model, hub_token=MARK, logins={MARK: 1})
    start = generate(model, ON, {"VLLM_ASCEND_LOGIN": MARK, "HF_TOKEN": MARK})
    assert start.statuses == [["compiled"] * 3]
    ours = [line for line in start.log.splitlines() if "graph mode" in line or "miss" in line]
    assert ours
    assert not leaks(stored_and_shipped(cache, tmp_path) | {"log": "\n".join(ours)})
