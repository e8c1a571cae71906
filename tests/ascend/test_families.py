"""A few of the families that `make families` tries."""

import json
from pathlib import Path

import pytest
from support.processes import fresh

TOOL = Path(__file__).parents[2] / "tools/families.py"


@pytest.mark.parametrize(
    "families",
    [
        # The graph's rounding turns a tie in the router: in solar_open's padded example, and in
        # glm4_moe's prefill. got_ocr2 hands logits_to_keep on to its attention.
        ["glm4_moe", "got_ocr2", "solar_open"],
        pytest.param(["gemma3_text", "gpt2", "phi3"], marks=pytest.mark.long),
    ],
    ids=" ".join,
)
def test_families_are_right_in_bfloat16_cold_and_on_a_second_device(families):
    printed = fresh(TOOL, *families).ok().out.splitlines()
    assert list(map(json.loads, printed)) == [[family, "Right", "Right"] for family in families]
