"""A release of vLLM that graph mode does not know: 0.36, or another under that number."""

from support.engine import NEW_TOKENS, ON, PROMPTS, RELEASE, generate
from support.models import stock_tokens
from support.processes import cli


def test_its_kernels_are_cached_and_its_graphs_left_alone(qwen3):
    how = {"prelude": "import vllm; vllm.__version__ = '0.36.0'"}
    if RELEASE != "0.36":
        how["env"] = {"VLLM_VERSION": f"{RELEASE}.0"}  # vllm-ascend asks this first
    cold, warm = generate(qwen3, ON, **how), generate(qwen3, ON, **how)
    assert cold.tokens == warm.tokens == stock_tokens(qwen3, PROMPTS, NEW_TOKENS)
    assert (cold.kinds - warm.kinds, warm.kinds) == ({"triton"}, {"inspection", "trace", "graph"})
    assert {each["kind"] for each in cli("list", "--json").json} == {"triton_kernels"}
    [line] = (line for line in warm.log.splitlines() if "ascend-graph " in line)
    assert "caches this engine's kernels, and leaves its graphs" in line
    assert "0.36.0 is installed" in line
