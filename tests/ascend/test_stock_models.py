"""transformers' models in bfloat16: cold on one device, then warm on the other in a new process."""

from pathlib import Path

import pytest
from support.processes import script

PROGRAM = Path(__file__).with_name("stock_model.py")
FAMILIES = ("bert", "llama", "t5", "vit", "resnet")
CASES = [(family, route) for family in FAMILIES for route in ("compile", "capture")]


@pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])
@pytest.mark.parametrize(("family", "route"), [*CASES, ("llama", "generate")])
def test_a_stock_model_is_right_cold_and_warm(family, route, compiler, tmp_path):
    (folder := tmp_path / "work").mkdir()
    cold = script(PROGRAM, family, route, compiler, "npu:0", cwd=folder)
    assert cold.json["compiles"] > 0
    assert "eagerly" not in cold.err
    warm = script(PROGRAM, family, route, compiler, "npu:1", cwd=folder).json
    assert (warm["hits"], warm["compiles"], warm["damaged"]) == (cold.json["compiles"], 0, 0)
    assert not list(folder.iterdir())
