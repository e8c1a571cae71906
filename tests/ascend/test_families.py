"""A few of the families that `make families` tries."""

import json
from pathlib import Path

from support.processes import fresh

TOOL = Path(__file__).parents[2] / "tools/families.py"


def test_families_are_right_in_bfloat16_cold_and_on_a_second_device():
    # In solar_open's padded example, the graph's rounding turns a tie in the router.
    families = ["gemma3_text", "gpt2", "phi3", "solar_open"]
    printed = fresh(TOOL, *families).ok().out.splitlines()
    assert list(map(json.loads, printed)) == [[family, "Right", "Right"] for family in families]
