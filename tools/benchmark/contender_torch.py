"""One start of transformers' own model: `eager`, or decoding with `compile` or `aot_compile`."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
import transformers
from measuring import process_seconds
from workload import CONTEXT, PROMPT, START_SIZES, median_ms, prompts, run_contender

STATIC_CACHE = 256
# Those that give the fastest step. docs/benchmarks.md has the others that were tried.
BEST_OPTIONS = {"freezing": True, "cpp_wrapper": True}


@torch.no_grad()
def measure(given: argparse.Namespace) -> dict[str, Any]:
    dtype = getattr(torch, given.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype).eval()
    config = model.config

    def forward(tokens: torch.Tensor, positions: torch.Tensor, cache: Any) -> Any:
        return model(input_ids=tokens, position_ids=positions, past_key_values=cache).logits

    def inputs(size: int, position: int) -> tuple[torch.Tensor, torch.Tensor, Any]:
        return torch.full((size, 1), position), torch.full((size, 1), position), caches[size]

    def prefill(tokens: list[list[int]]) -> torch.Tensor:
        (cache := caches[len(tokens)]).reset()
        output = model(input_ids=torch.tensor(tokens), past_key_values=cache, logits_to_keep=1)
        return output.logits[:, -1].argmax(-1)

    def ready(size: int) -> Callable[..., Any]:
        if given.name == "eager":
            return forward
        if given.name == "compile":
            torch._inductor.config.freezing = True  # Dynamo reads it before the options apply
            return torch.compile(forward, fullgraph=True, dynamic=False, options=BEST_OPTIONS)
        path = given.folder / f"{size}.aot"
        if not path.exists():
            # Some of this model's guards cannot be saved, so all are dropped.
            options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
            compiled = torch.compile(forward, fullgraph=True, dynamic=False, options=options)
            built = compiled.aot_compile((inputs(size, 0), {}))
            built.save_compiled_function(str(path), external_data={"model": model})
            return built
        with path.open("rb") as file:
            return torch.compiler.load_compiled_function(
                file, f_globals=globals(), external_data={"model": model}
            )

    caches, functions = {}, {}
    for size in START_SIZES:
        caches[size] = transformers.StaticCache(config=config, max_cache_len=STATIC_CACHE)
        caches[size].early_initialization(
            size, config.num_key_value_heads, config.head_dim, dtype, model.device
        )
        functions[size] = ready(size)
        if given.name != "eager":
            functions[size](*inputs(size, 0))
    text = tokenizer.decode(prefill([tokenizer(PROMPT)["input_ids"]]))
    figures = {"text": text, "process": process_seconds()}
    if given.no_steps:
        return figures

    def step_ms(size: int) -> float:
        prefill(prompts(size))
        return median_ms(lambda index: functions[size](*inputs(size, CONTEXT + index)).argmax(-1))

    return figures | {"steps": {size: step_ms(size) for size in START_SIZES}}


if __name__ == "__main__":
    run_contender(__doc__, measure)
