"""A user's program: vLLM with the given options, and greedy prompts."""

import asyncio
import json
import sys

import vllm


def offline(options, prompts, sampling):
    llm = vllm.LLM(**options)
    tokens = [list(result.outputs[0].token_ids) for result in llm.generate(prompts, sampling)]
    return tokens, llm.collective_rpc("graph_report") if is_on(options) else []


async def data_parallel(options, prompts, sampling):
    """Each rank gets each prompt."""
    from vllm.v1.engine.async_llm import AsyncLLM

    from graph_backend.vllm_plugin.compat import call_every_worker

    engine = AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(**options))

    async def ask(number, prompt, rank):
        replies = engine.generate(prompt, sampling, f"{rank} {number}", data_parallel_rank=rank)
        return list([reply async for reply in replies][-1].outputs[0].token_ids)

    try:
        ranks = range(options["data_parallel_size"])
        tokens = await asyncio.gather(
            *(ask(*p, rank) for rank in ranks for p in enumerate(prompts))
        )
        return tokens, await call_every_worker(engine, "graph_report") if is_on(options) else []
    finally:
        engine.shutdown()


def is_on(options):
    return "enable_graph_mode" in options.get("additional_config", {})


if __name__ == "__main__":
    options, prompts, new_tokens = map(json.loads, sys.argv[1:])
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    if "data_parallel_size" in options:
        tokens, ranks = asyncio.run(data_parallel(options, prompts, sampling))
    else:
        tokens, ranks = offline(options, prompts, sampling)
    print("\nRESULT", json.dumps({"tokens": tokens, "ranks": ranks}), flush=True)
