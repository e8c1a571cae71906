"""A user's program: vLLM with the given options, and greedy prompts."""

import asyncio
import json
import os
import sys
import tempfile

import vllm
from safetensors.torch import load_file
from torch._inductor.runtime.cache_dir_utils import cache_dir
from vllm.lora.request import LoRARequest

from graph_backend.vllm_plugin import compat


def offline(options, prompts, sampling):
    """With `adapter` or `trained`, which are folders, the prompts are asked a second time."""
    adapter, trained = options.pop("adapter", None), options.pop("trained", None)
    llm = vllm.LLM(**options)
    results = llm.generate(prompts, sampling)
    if adapter:
        results += llm.generate(prompts, sampling, lora_request=LoRARequest("mine", 1, adapter))
    if trained:
        take_weights(llm, trained)
        results += llm.generate(prompts, sampling)
    tokens = [list(result.outputs[0].token_ids) for result in results]
    reports = llm.collective_rpc("graph_report") if has_report(options) else []
    llm.llm_engine.engine_core.shutdown()  # 0.23 leaves this to atexit, which a forked start skips
    return tokens, reports


def take_weights(llm, folder):
    """As verl and ms-swift do between two steps of training. Level 2 discards the old weights."""
    llm.sleep(level=2)
    os.close(tempfile.mkstemp(dir=cache_dir())[0])  # as the trainer's own torch.compile does
    weights = load_file(f"{folder}/model.safetensors", device="npu")
    llm.wake_up(tags=["weights"])
    llm.apply_model(lambda model: model.load_weights(weights.items()))
    llm.wake_up(tags=["kv_cache"])
    llm.reset_prefix_cache()


async def data_parallel(options, prompts, sampling):
    """Each rank gets each prompt."""
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(**options))

    async def ask(number, prompt, rank):
        replies = engine.generate(prompt, sampling, f"{rank} {number}", data_parallel_rank=rank)
        return list([reply async for reply in replies][-1].outputs[0].token_ids)

    try:
        ranks = range(options["data_parallel_size"])
        tokens = await asyncio.gather(
            *(ask(*p, rank) for rank in ranks for p in enumerate(prompts))
        )
        reports = has_report(options) and await compat.call_every_worker(engine, "graph_report")
        return tokens, reports or []
    finally:
        engine.shutdown()


def has_report(options):
    return "enable_graph_mode" in options.get("additional_config", {}) and not compat.why_untested()


if __name__ == "__main__":
    options, prompts, new_tokens = map(json.loads, sys.argv[1:])
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    if "data_parallel_size" in options:
        tokens, ranks = asyncio.run(data_parallel(options, prompts, sampling))
    else:
        tokens, ranks = offline(options, prompts, sampling)
    print("\nRESULT", json.dumps({"tokens": tokens, "ranks": ranks}), flush=True)
