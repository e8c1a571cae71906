"""The commands of docs/vllm.md as they are written, each in a new process and a new pod."""

import openai
import pytest
from support import manual, server
from support.engine import NEW_TOKENS, PROMPTS, SAVES_ONLY_THE_TRACE, in_new_pod
from support.engine_models import edit_config
from support.models import save_tiny, stock_tokens


@pytest.mark.long
def test_a_first_start_and_then_a_new_pod(tmp_path):
    # A folder comes before a name on the hub, so this stands in for the documented model.
    model = save_tiny(tmp_path / "Qwen/Qwen3-8B", "qwen3", head_dim=32)
    edit_config(model, dtype="float16")
    served = []

    def vllm(arguments, variables):
        def serve(env, cwd):
            with server.serving(*arguments[1:], env=variables | env, cwd=tmp_path) as address:
                client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
                asked = {"model": "tiny", "prompt": PROMPTS[0], "max_tokens": NEW_TOKENS}
                more = {"temperature": 0, "extra_body": {"return_token_ids": True}}
                reply = client.completions.create(**asked, **more)
                return reply.choices[0].token_ids, server.counters(address)["hits_total", None]

        served.append((arguments, variables, in_new_pod(serve)))

    pod = {"HOME": str(tmp_path), "TRITON_HOME": str(tmp_path)}
    manual.run_shell("docs/vllm.md", tmp_path, needs="vllm", env=pod, vllm=vllm, is_fresh=True)
    vllm(*served[0][:2])
    first, again = served[0][2], served[-1][2]
    [expected] = stock_tokens(model, PROMPTS[:1], NEW_TOKENS)
    assert (first.done, again.done) == ((expected, 0), (expected, 4))
    compiled = {line.split()[0] for line in again.compiles}
    assert compiled == ({"graph"} if SAVES_ONLY_THE_TRACE else set())
