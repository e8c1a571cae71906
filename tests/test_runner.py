import pytest
import torch
from support.models import save_tiny, shared_cache, stock_tokens, token_prompts

from graph_backend import GraphError, ModelRunner

GRAPHS = {"enable_graph_mode": True}
PROMPTS = token_prompts(1, 5, 17, 33, 8, 2, 40)


def runner(model, **options):
    given = {"additional_config": GRAPHS, "compiler": "fx", "cache_dir": shared_cache()}
    return ModelRunner(model, **given | options)


def tokens(results):
    return [result.token_ids for result in results]


@pytest.fixture(scope="module")
def expected(llama):
    return stock_tokens(llama, PROMPTS, 24)


def test_without_the_switch_it_is_eager(llama, expected, cache):
    assert tokens(ModelRunner(llama).generate(PROMPTS, max_tokens=24)) == expected
    assert not cache.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 3},
        {"batch_sizes": [8], "block_size": 5},
        {"max_num_seqs": 4, "max_model_len": 64, "kv_cache_memory_bytes": 5 * 8192},
        {"batch_sizes": "1,4", "compiler": "inductor"},
    ],
)
def test_greedy_tokens_are_transformers(llama, expected, options, counts):
    served = runner(llama, **options)
    assert tokens(served.generate(PROMPTS, max_tokens=24)) == expected
    assert counts("eager_calls") == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("compiler", ["fx", "inductor"])
def test_half_precision_picks_tokens_that_float32_ranks_at_the_top(llama, dtype, compiler):
    import transformers

    exact = transformers.AutoModelForCausalLM.from_pretrained(llama)
    results = runner(llama, dtype=dtype, compiler=compiler, batch_sizes=[2]).generate(PROMPTS, 8)
    for prompt, output in zip(PROMPTS, tokens(results), strict=True):
        logits = exact(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
        behind = logits.max(-1).values - logits[range(8), output]
        assert behind.max() < 0.5


def test_stop_tokens_end_a_request_and_a_waiting_one_joins(llama, expected):
    stops = {expected[0][2], expected[3][9]}
    served = runner(llama, max_num_seqs=2)
    results = served.generate(PROMPTS, max_tokens=24, stop_token_ids=stops)
    for result, full in zip(results, expected, strict=True):
        end = next((index for index, token in enumerate(full) if token in stops), None)
        assert result.token_ids == (full if end is None else full[: end + 1])
        assert result.finish_reason == ("length" if end is None else "stop")
    steps = [len(output) - 1 for output in tokens(results)]
    in_fixed_pairs = sum(max(steps[index : index + 2]) for index in range(0, len(steps), 2))
    assert served._engine.serving.step_counts["graph"] < in_fixed_pairs


def test_the_models_own_end_token_stops_it(tmp_path, expected):
    served = runner(save_tiny(tmp_path / "model", eos_token_id=expected[1][3]), max_num_seqs=1)
    assert tokens(served.generate(PROMPTS[1:2], 24)) == [expected[1][:4]]
    assert tokens(served.generate(PROMPTS[1:2], 24, ignore_eos=True)) == [expected[1]]


def test_sampling(llama, expected):
    served = runner(llama, max_num_seqs=2)

    def sample(prompts=PROMPTS, **how):
        return tokens(served.generate(prompts, 24, **{"temperature": 1.5} | how))

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(PROMPTS[2:3], seed=1) == sample(seed=1)[2:3]
    assert sample() != sample()
    assert sample(top_p=1e-6) == sample(temperature=1e-9) == expected


def test_a_reply_ends_at_max_model_len(llama):
    [result] = runner(llama, max_model_len=20, max_num_seqs=1).generate(PROMPTS[2:3], 50)
    assert (len(result.token_ids), result.finish_reason) == (3, "length")


def test_padded_rows_change_only_the_requests_own_slots(llama):
    engine = runner(llama, batch_sizes=[8])._engine
    caches = [tensor.fill_(7) for layer in engine.steps.caches for tensor in layer]
    engine.serving.decode(*engine.steps.decode_inputs([(5, 0, [3]), (6, 2, [9]), (7, 17, [1, 4])]))
    for tensor in caches:
        assert (tensor != 7).any(-1).nonzero().tolist() == [[3, 0], [4, 1], [9, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seq": 2}, "did you mean 'max_num_seqs'"),
        ({"enforce_eager": True}, "both on"),
        ({"max_model_len": 500}, "over the model's own limit of 128"),
        ({"kv_budget": "64MiB"}, "one sequence"),
    ],
)
def test_bad_options(llama, options, message, cache):
    with pytest.raises(GraphError, match=message):
        runner(llama, **options, cache_dir=cache)  # a recorded KV size would fit that budget


@pytest.fixture(scope="module")
def eager(llama):
    return ModelRunner(llama)


@pytest.mark.parametrize("prompt", ["", [], [128], [-1], [1.5], None, "x" * 128])
def test_bad_prompts(eager, prompt):
    with pytest.raises(GraphError, match="prompt"):
        eager.generate([prompt])
