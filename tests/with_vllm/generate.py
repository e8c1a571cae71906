"""A user's program: `vllm.LLM` with the given options, then rounds of greedy prompts."""

import json
import sys

import vllm

if __name__ == "__main__":
    options, rounds = map(json.loads, sys.argv[1:])
    llm = vllm.LLM(dtype="float32", disable_log_stats=False, **options)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    results = [llm.generate([{"prompt_token_ids": p} for p in each], greedy) for each in rounds]
    metrics = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    summary = {
        "tokens": [list(result.outputs[0].token_ids) for each in results for result in each],
        "cached_tokens": sum(result.num_cached_tokens for result in results[-1]),
        "preemptions": metrics["vllm:num_preemptions"],
        "ranks": llm.collective_rpc("graph_report") if "additional_config" in options else [],
    }
    print("RESULT", json.dumps(summary))
