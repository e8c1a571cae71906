import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import cli

from graph_backend import GraphError
from graph_backend.devices.cpu import host_budget
from graph_backend.kv_sizing import KVDemand

MIB = 2**20
blocks = st.integers(1, 4 * MIB)
budgets = st.integers(300 * MIB, 80_000 * MIB)
tolerances = st.integers(0, 128 * MIB)


@given(blocks, budgets, tolerances, st.lists(st.floats(0.9, 1.1), max_size=5))
def test_a_plan_fits_and_strands_little(block, budget, tolerance, shares):
    recorded = [int(budget * share) // block for share in shares]
    chosen = KVDemand(block, 1, None).blocks_within(budget, tolerance, recorded)
    slack = max(2 * tolerance, budget * 0.02) + block
    assert 0 <= budget - chosen * block <= slack
    close = [count for count in recorded if 0 <= budget - count * block <= slack]
    assert chosen == max(close, default=(budget - tolerance) // block)


@given(blocks, budgets, tolerances, st.floats(-1, 1))
def test_a_budget_that_floats_within_the_tolerance_keeps_its_plan(block, budget, tolerance, drift):
    demand = KVDemand(block, 1, None)
    first = demand.blocks_within(budget, tolerance, [])
    assert demand.blocks_within(budget + int(drift * tolerance), tolerance, [first]) == first


@given(blocks, budgets, tolerances, st.integers(1, 10**4), st.lists(st.integers(1, 10**5)))
def test_no_more_is_planned_than_sequences_can_use(block, budget, tolerance, most, recorded):
    assert KVDemand(block, 1, most).blocks_within(budget, tolerance, recorded) <= most


@given(blocks, budgets, tolerances, st.integers(1, 10**5))
def test_a_budget_under_one_sequence_is_refused(block, budget, tolerance, needed):
    needed += (budget - tolerance) // block
    with pytest.raises(GraphError, match=f"{needed * block} bytes that one sequence"):
        KVDemand(block, needed, None).blocks_within(budget, tolerance, [])


def test_starts_with_floating_and_alternating_budgets(tiny):
    def start(*size):
        env = {"VLLM_ASCEND_KV_CACHE_MEGABYTES_FLOATING_TOLERANCE": 0.25}
        done = cli("warm", *tiny, "--batch-sizes", "256", *size, env=env)
        return done.json["kv_cache"]["bytes"] / MIB, done.json["kv_cache"]["reused"], done.statuses

    assert start("--kv-budget", "4MiB") == (3.75, False, ["compiled"])
    assert start("--kv-budget", "3.8MiB") == (3.75, True, ["hit"])
    assert start("--kv-budget", "8MiB") == (7.75, False, ["compiled"])
    assert start("--kv-budget", "4.2MiB") == (3.75, True, ["hit"])
    assert start("--kv-budget", "8MiB") == (7.75, True, ["hit"])
    assert start("--kv-cache-memory-bytes", "4MiB") == (4, False, ["compiled"])


def test_the_host_budget_respects_a_container_limit(tmp_path):
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.current").write_text("700\n")
    (tmp_path / "memory.stat").write_text("anon 500\ninactive_file 100\n")
    assert host_budget(0.5, tmp_path) == 200
    (tmp_path / "memory.max").write_text("max\n")
    assert host_budget(0.5, tmp_path) > MIB
