"""Our graphs inside vllm-ascend's ACL graphs, by choice."""

import pytest
from support.engine import NEW_TOKENS, ON, PROMPTS, RELEASE, generate, has_several_ranks
from support.models import save_family, save_tiny, stock_tokens

# A prefill of four tokens is as long as a bucket.
NO_PREFILL_IN_A_GRAPH = """
    from graph_backend.graphs.dispatch import Dispatcher
    call = Dispatcher.__call__

    def checked(graphs, *arguments):
        from vllm.forward_context import get_forward_context

        for metadata in (get_forward_context().attn_metadata or {}).values():
            assert metadata.max_query_len == 1, "a prefill ran in a decode graph"
            print("a decode step was checked")
        return call(graphs, *arguments)

    Dispatcher.__call__ = checked
    """


@pytest.mark.skipif(RELEASE == "0.35", reason="this release has it")
def test_an_earlier_release_says_so_and_caches_the_engines_graphs(qwen3):
    start = generate(qwen3, ON | {"graph_compiler": "npugraph_ex"})
    assert start.tokens == stock_tokens(qwen3, PROMPTS, NEW_TOKENS)
    assert start.log.count("building none with 'npugraph_ex': that needs vLLM 0.35") == 1
    assert {each["compiler"] for each in start.result["ranks"][0]["graphs"]} == {"vllm-ascend"}


@pytest.mark.skipif(RELEASE != "0.35", reason="our own capture needs 0.35")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"max_num_batched_tokens": 4}),
        pytest.param("qwen3_moe", {}, marks=pytest.mark.long),
        pytest.param("qwen2", {"tensor_parallel_size": 2}, marks=pytest.mark.long),
    ],
)
def test_cold_and_warm_with_another_kv_size(family, options, tmp_path):
    save = save_family if "moe" in family else save_tiny
    model, ours = save(tmp_path / "model", family), ON | {"graph_compiler": "npugraph_ex"}
    options = options | {"compilation_config": {"decode_cudagraph_capture_request_sizes": [2, 4]}}
    cold = generate(model, ours, prelude=NO_PREFILL_IN_A_GRAPH, **options)
    warm = generate(model, ours, gpu_memory_utilization=0.15, **options)
    assert cold.tokens == warm.tokens == stock_tokens(model, PROMPTS, NEW_TOKENS)
    assert (cold.statuses[0], warm.statuses[0]) == (["compiled"] * 2, ["hit"] * 2)
    # Workers of several ranks are spawned, and the prelude does not reach them.
    assert ("a decode step was checked" in cold.log) != has_several_ranks(options)
    assert (cold.kinds, warm.kinds) == ({"inspection", "triton"}, set())
    assert ("traced at each start" in warm.log) == ("moe" in family)
    assert warm.result["ranks"][0]["counters"]["eager_decode_steps"] == 0
