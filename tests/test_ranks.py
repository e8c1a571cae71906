from support.processes import Started, write

PROGRAM = """
    import json, sys, torch.distributed as dist
    from graph_backend.kv_sizing import KVSupply, agree
    rank, store = int(sys.argv[1]), sys.argv[2]
    sizes, budget, tolerance, recorded = json.loads(sys.argv[3])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    agreed = agree(sizes, KVSupply(budget, tolerance, False, recorded), dist.group.WORLD)
    dist.barrier()
    print(json.dumps([agreed.budget, agreed.tolerance, sorted(agreed.recorded_blocks)]))
    """


def agree(folder, *proposals):
    program = write(folder / "rank.py", PROGRAM)
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [Started([program, n, folder / "store", each], env) for n, each in enumerate(proposals)]
    return [rank.wait() for rank in ranks]


def test_ranks_with_different_budgets_and_plans_agree(tmp_path):
    done = agree(tmp_path, [[1, 2], 900, 64, [7]], [[1, 2], 800, 32, []])
    assert [each.ok().out.splitlines()[-1] for each in done] == ["[800, 64, [7]]"] * 2


def test_ranks_with_different_buckets_all_name_both_lists(tmp_path):
    for done in agree(tmp_path, [[1, 2], 900, 64, []], [[1, 4], 900, 64, []]):
        assert "rank 0 has the batch sizes [1, 2] and rank 1 has [1, 4]" in done.err
