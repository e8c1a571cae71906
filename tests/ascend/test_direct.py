import shutil

import pytest
from support.direct import assert_direct_and_equal, mapped_below, replies, start, why_full
from support.models import save_family
from support.processes import CLI, fresh


@pytest.mark.parametrize(
    ("compiler", "family"), [("torchair", "qwen3_moe"), ("npugraph_ex", "llama")]
)
def test_a_direct_start_gives_the_full_starts_replies_and_outlives_its_files(
    compiler, family, tmp_path, cache
):
    model = save_family(tmp_path / "model", family)
    runner = assert_direct_and_equal(model, device="npu", compiler=compiler)
    expected = replies(runner)
    assert not mapped_below(model, cache)
    shutil.rmtree(model)
    shutil.rmtree(cache)
    assert replies(runner) == expected


def test_a_given_budget_leaves_the_memory_for_steps_unmeasured(llama):
    options = {"device": "npu", "compiler": "fx"}
    start(llama, kv_budget="1GB", **options)
    assert why_full(start(llama, kv_budget="1GB", **options)) is None
    assert "has measured the memory" in why_full(start(llama, **options))
    assert why_full(start(llama, **options)) is None


def test_a_new_process_does_not_import_transformers(llama):
    command = *CLI, "generate", "--model", llama, "--batch-sizes", "2", "--prompt", "hi", "--json"
    full, direct = fresh(*command), fresh("-X", "importtime", *command)
    assert (direct.json["start"], direct.tokens) == ({"direct": True, "reason": None}, full.tokens)
    assert {graph["compiler"] for graph in direct.graphs} == {"torchair"}
    assert "transformers" not in [line.split("|")[-1].strip() for line in direct.err.splitlines()]
