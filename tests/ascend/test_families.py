"""A few of the families that `make families` tries."""

import json
from pathlib import Path

from support.processes import fresh

TOOL = Path(__file__).parents[2] / "tools/families.py"


def test_families_are_right_in_bfloat16_cold_and_on_a_second_device():
    # The graph's rounding turns a tie in the router: in solar_open's padded example, and in
    # glm4_moe's prefill. got_ocr2 hands logits_to_keep on to its attention.
    families = ["gemma3_text", "glm4_moe", "got_ocr2", "gpt2", "phi3", "solar_open"]
    printed = fresh(TOOL, *families).ok().out.splitlines()
    assert list(map(json.loads, printed)) == [[family, "Right", "Right"] for family in families]
