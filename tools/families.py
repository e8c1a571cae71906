"""Tries a tiny random model of every causal-LM family in transformers, and writes docs/families.md.

Under `tests/ascend/run`, each that is right on the CPU is tried on the mock NPU too. Exits 1 if a
family starts and then gives tokens other than transformers' own, or crashes.
"""

import argparse
import importlib
import json
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tiny_models import save_tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from graph_backend import GraphError, ModelRunner
from graph_backend._errors import CompileError, summary
from graph_backend.runner.model import architecture
from graph_backend.runner.start.direct import installation

FORK = multiprocessing.get_context("fork")
NEW_TOKENS = 12
PROMPT_LENGTHS = (2, 19, 41)
NPU_COMPILERS = ("torchair", "npugraph_ex")
PAGE = """# Model families

`make families` writes this page, here with transformers {version}. It serves a tiny random model of
each causal-LM family: three prompts of up to 41 tokens in one padded batch, past a sliding window
of 8.

- **On a CPU,** from `fx` graphs in float32. *Right* means transformers' own greedy tokens, from a
  full start and then from a [direct start](runner.md#direct-start).
- **On the [mock NPU](testing.md#the-mock-npu),** in bfloat16 with `torchair` and with
  `npugraph_ex`: cold on `npu:0`, then warm on `npu:1` in a new process. *Right* means the same
  tokens from both starts, as close to float32's best as transformers' own in bfloat16. A decode
  step is one graph, unless the table names operators between graphs. This is no run on a device.

Each model is its family's default configuration, made small. A checkpoint that turns on more, such
as LFM2's convolutions, may still be refused: see [The runner](runner.md#models).

| On a CPU | On the mock NPU | Count | Families |
|---|---|---|---|
"""


def attempt(family: str) -> tuple[str, str, str]:
    """The results on the CPU and on the NPU."""
    torch.set_num_threads(1)  # threads would not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        on_cpu = _outcome(folder, _on_cpu, family, folder)
        if not on_cpu.startswith("Right") or "torch_npu" not in sys.modules:
            return family, on_cpu, ""
        results = {name: _outcome(folder, _on_npu, folder, name) for name in NPU_COMPILERS}
    if len(set(results.values())) == 1:
        return family, on_cpu, results["torchair"]
    return family, on_cpu, ". ".join(f"`{name}`: {how}" for name, how in results.items())


def _outcome(folder: str, run: Callable[..., str], *arguments: str) -> str:
    try:
        return run(*arguments)
    except GraphError as error:
        print(error, file=sys.stderr)
        kind = "CRASHED" if isinstance(error, CompileError) else "Refused"
        return f"{kind}: {_reason(error, folder)}"
    except Exception as error:
        return f"CRASHED: {summary(error)}"


def _prompts() -> list[list[int]]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(5, 90, (n,), generator=generator).tolist() for n in PROMPT_LENGTHS]


def _stock(folder: str, dtype: torch.dtype) -> Any:
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=dtype, attn_implementation="eager").requires_grad_(False)


class Served(NamedTuple):
    tokens: list[list[int]]
    status: str
    between_graphs: list[str]
    why_not_direct: str | None

    def right(self) -> str:
        """Of a warm start."""
        parts = ["Right"]
        if self.between_graphs:
            parts.append(f"with {', '.join(self.between_graphs)} between graphs")
        if self.why_not_direct:
            parts.append(f"by a full start, since {self.why_not_direct}")
        return ", ".join(parts)


def _serve(folder: str, options: dict[str, str]) -> Served:
    # This process patches nothing, and a new one for each start would triple the time.
    installation.has_imported_transformers = lambda: False
    if hasattr(torch.nn.Module, "smart_apply"):
        del torch.nn.Module.smart_apply  # transformers adds it, whenever it is missing
    torch.set_num_threads(1)  # else the loader's threads race to renew torch's pool after a fork
    config = {"enable_graph_mode": True}
    runner = ModelRunner(
        folder, additional_config=config, batch_sizes=[4], cache_dir=f"{folder}/cache", **options
    )
    results = runner.generate(_prompts(), NEW_TOKENS, ignore_eos=True)
    loaded = runner._engine.loaded
    between = [call.split()[0] for call in loaded.graphs[4].calling.between_graphs]
    tokens = [result.token_ids for result in results]
    return Served(tokens, loaded.statuses[4], between, runner._engine.why_not_direct)


def _logits(stock: Any, replies: list[list[int]]) -> torch.Tensor:
    """For each token of the replies, after all before it."""
    return torch.cat(
        [
            stock(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
            for prompt, reply in zip(_prompts(), replies, strict=True)
        ]
    )


def _on_cpu(family: str, folder: str) -> str:
    architecture.require_servable_class(transformers.CONFIG_MAPPING[family], folder)
    try:
        save_tiny_model(family, folder)
        stock = _stock(folder, torch.float32)
        stock(torch.tensor(_prompts()[:1]))
    except Exception as error:
        print(family, summary(error), file=sys.stderr)
        return "Not tried: transformers itself cannot build or run the tiny model alone"
    cold, warm = (_serve(folder, {"compiler": "fx", "device": "cpu"}) for _ in range(2))
    replies = cold.tokens
    is_greedy = torch.equal(_logits(stock, replies).argmax(-1), torch.tensor(replies).flatten())
    return warm.right() if is_greedy and warm.tokens == replies else "WRONG"


def _on_npu(folder: str, compiler: str) -> str:
    starts = []
    for device in ("npu:0", "npu:1"):
        with ProcessPoolExecutor(1, FORK) as process:
            options = {"compiler": compiler, "device": device, "dtype": "bfloat16"}
            starts.append(process.submit(_serve, folder, options).result())
    replies, warm = starts[0].tokens, starts[1]
    if (warm.tokens, warm.status) != (replies, "hit"):
        return "WRONG on the second device"
    rounded = _stock(folder, torch.bfloat16)
    theirs = _logits(rounded, replies).argmax(-1)
    exact = _logits(rounded.float(), replies)

    def shortfall(tokens: torch.Tensor) -> float:
        """Below the best logit, in standard deviations. Random tokens give about 2.5."""
        chosen = exact.gather(1, tokens.view(-1, 1))[:, 0]
        return float(((exact.amax(-1) - chosen) / exact.std(-1)).mean())

    if shortfall(torch.tensor(replies)) > 2 * shortfall(theirs) + 0.1:
        return "WRONG"
    return warm.right()


def _reason(error: GraphError, folder: str) -> str:
    text = str(error).replace(folder, "it").removeprefix("the runner cannot serve it: ")
    if text.startswith("cannot trace it: its Python"):
        return "its Python depends on a tensor's values, and cannot be traced"
    return re.split(r";| \(| by \d", text)[0].replace("|", "/")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="only these, and write no page")
    chosen = parser.parse_args().families
    by_result = defaultdict(list)
    attempt("llama")  # the forks then find torch's tracer imported
    if "torch_npu" in sys.modules:
        importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom")
    elif not chosen:
        raise SystemExit("the page has a column for the mock NPU; run `make families`")
    with ProcessPoolExecutor(mp_context=FORK) as pool:
        for family, *results in pool.map(attempt, chosen or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            print(json.dumps([family, *results]), flush=True)
            by_result[tuple(results)].append(family)
    rows = sorted(
        by_result.items(), key=lambda row: (not row[0][0].startswith("Right"), -len(row[1]))
    )
    if not chosen:
        lines = (
            f"| {cpu} | {npu} | {len(who)} | {', '.join(sorted(who))} |\n"
            for (cpu, npu), who in rows
        )
        page = PAGE.format(version=transformers.__version__) + "".join(lines)
        (Path(__file__).parents[1] / "docs/families.md").write_text(page)
    raise SystemExit(any(re.search("WRONG|CRASHED", " ".join(each)) for each in by_result))


if __name__ == "__main__":
    main()
