"""Graph mode in vLLM, beside vLLM's own compile route and `enforce_eager`. Run it in .venv-vllm."""

import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import Target, arguments_or_start, process_seconds, report, run, spread

NEW_TOKENS = 48
MODES = {
    "ours": {"additional_config": {"enable_graph_mode": True}},
    "vllm_compile": {},
    "eager": {"enforce_eager": True},
}
LOCAL = {
    "VLLM_NO_USAGE_STATS": 1,
    "DO_NOT_TRACK": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
}


def start(mode: str, model: str) -> dict[str, Any]:
    import vllm
    from vllm.v1.executor import Executor
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

    # The profiling run is no part of compiling, and only vLLM's own route would make one.
    StandaloneCPUModelRunner.profile_run = lambda self: None
    warm_up, began = Executor.compile_or_warm_up_model, []

    def timed(self: Any) -> Any:
        began.append(time.perf_counter())
        return warm_up(self)

    Executor.compile_or_warm_up_model = timed
    llm = vllm.LLM(model, dtype="float32", max_num_seqs=8, max_model_len=2048, **MODES[mode])
    first = vllm.SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    llm.generate([{"prompt_token_ids": [5, 6, 7, 8]}], first, use_tqdm=False)
    starts = {"ready": time.perf_counter() - began[0], "process": process_seconds()}

    def taken(requests: int, tokens: int) -> float:
        prompts = [{"prompt_token_ids": list(range(9 + n, 109 + n))} for n in range(requests)]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        started = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - started

    def step_ms(requests: int) -> float:
        taken(requests, 2)  # the prompts are then in the prefix cache, for both runs
        return (taken(requests, 1 + NEW_TOKENS) - taken(requests, 1)) / NEW_TOKENS * 1000

    return starts | {"1": step_ms(1), "8": step_ms(8)}


def main() -> None:
    given = arguments_or_start(__doc__, start)
    with tempfile.TemporaryDirectory() as scratch:
        homes = ("GRAPH_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")
        env = LOCAL | {name: f"{scratch}/{name}" for name in homes}

        def one(mode: str) -> Any:
            return run(Path(__file__).name, mode, given.model, env=env)

        cold = {mode: round(one(mode)["ready"], 1) for mode in ("ours", "vllm_compile")}
        rounds = [{mode: one(mode) for mode in MODES} for _ in range(given.rounds)]
    warm = {
        mode: {name: spread(each[mode][name] for each in rounds) for name in rounds[0][mode]}
        for mode in MODES
    }

    def gain(peer: str, name: str) -> float:
        return warm[peer][name]["median"] / warm["ours"][name]["median"]

    targets = [
        Target("first reply on a warm start, against vLLM's", gain("vllm_compile", "ready"), 10),
        Target("step of 1 request, against enforce_eager", gain("eager", "1"), 1),
        Target("step of 8 requests, against enforce_eager", gain("eager", "8"), 1),
    ]
    report({"model": given.model, "cold_seconds": cold, "warm": warm}, targets, given.output)


if __name__ == "__main__":
    main()
