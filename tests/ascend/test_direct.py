import shutil

import pytest
from support.direct import assert_full_then_direct, direct_start, mapped_below, replies, start
from support.models import FULL_LATENT, needs_latents, save_family
from support.processes import CLI, fresh


@pytest.mark.parametrize(
    ("compiler", "family"), [("torchair", "qwen3_moe"), ("npugraph_ex", "llama")]
)
def test_a_direct_start_gives_the_full_starts_replies_and_outlives_its_files(
    compiler, family, tmp_path, cache
):
    model = save_family(tmp_path / "model", family)
    runner = assert_full_then_direct(model, device="npu", compiler=compiler)
    expected = replies(runner)
    assert not mapped_below(runner, model, cache)
    shutil.rmtree(model)
    shutil.rmtree(cache)
    assert replies(runner) == expected


def test_a_given_budget_leaves_the_memory_for_steps_unmeasured(llama):
    options = {"device": "npu", "compiler": "fx"}
    start(llama, kv_budget="1GB", **options)
    direct_start(llama, kv_budget="1GB", **options)
    assert_full_then_direct(llama, "has measured the memory", **options)


@needs_latents
def test_a_direct_start_has_the_same_weights(tmp_path):
    model = save_family(tmp_path, "deepseek_v2", **FULL_LATENT)
    direct = assert_full_then_direct(model, device="npu", compiler="torchair")
    formats = "set(map(torch.ops.npu.get_npu_format, runner._engine.loaded.tensors.values()))"
    assert 29 in direct.program.value(formats)


def test_a_new_process_does_not_import_transformers(llama):
    command = *CLI, "generate", "--model", llama, "--batch-sizes", "2", "--prompt", "hi", "--json"
    full, direct = fresh(*command), fresh("-X", "importtime", *command)
    assert (direct.json["start"], direct.tokens) == ({"direct": True, "reason": None}, full.tokens)
    assert {graph["compiler"] for graph in direct.graphs} == {"torchair"}
    assert "transformers" not in [line.split("|")[-1].strip() for line in direct.err.splitlines()]
