"""Tries a tiny random model of every causal-LM family in transformers, and writes docs/families.md.

Exits 1 if a family starts and then gives tokens other than transformers' own, or crashes.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from tiny_models import save_tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from graph_backend import GraphError, ModelRunner
from graph_backend._errors import summary
from graph_backend.runner import architecture

NEW_TOKENS = 12
PROMPT_LENGTHS = (2, 19, 41)
PAGE = """# Model families

`python tools/families.py` writes this page, here with transformers {version}. It serves a tiny
random model of each causal-LM family from `fx` graphs in float32: three prompts of up to 41 tokens
in one padded batch, past a sliding window of 8. *Right* means transformers' own greedy tokens.

Each model is its family's default configuration, made small. A checkpoint that turns on more, such
as LFM2's convolutions, may still be refused: see [Usage](usage.md#models).

| Result | Count | Families |
|---|---|---|
"""


def attempt(family: str) -> tuple[str, str]:
    torch.set_num_threads(1)  # threads would not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        try:
            return family, _result(family, folder)
        except GraphError as error:
            return family, f"Refused: {_reason(error, folder)}"
        except Exception as error:
            return family, f"CRASHED: {summary(error)}"


def _result(family: str, folder: str) -> str:
    kind = transformers.CONFIG_MAPPING[family]
    architecture.require_servable_class(kind, folder)
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(5, 90, (n,), generator=generator).tolist() for n in PROMPT_LENGTHS]
    try:
        save_tiny_model(family, folder)
        stock = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        stock(torch.tensor(prompts[:1]))
    except Exception as error:
        print(family, summary(error), file=sys.stderr)
        return "Not tried: transformers itself cannot build or run the tiny model alone"
    runner = ModelRunner(
        folder,
        additional_config={"enable_graph_mode": True},
        batch_sizes=[4],
        compiler="fx",
        cache_dir=f"{folder}/cache",
    )
    results = runner.generate(prompts, NEW_TOKENS, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        # Each token must be the best one after all before it, which is what greedy means.
        logits = stock(torch.tensor([prompt + result.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        if logits.argmax(-1).tolist() != result.token_ids:
            return "WRONG"
    return "Right"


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
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for family, result in pool.imap(attempt, chosen or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            print(json.dumps([family, result]), flush=True)
            by_result[result].append(family)
    rows = sorted(by_result.items(), key=lambda row: (row[0] != "Right", -len(row[1])))
    if not chosen:
        table = "".join(f"| {how} | {len(who)} | {', '.join(sorted(who))} |\n" for how, who in rows)
        page = PAGE.format(version=transformers.__version__) + table
        (Path(__file__).parents[1] / "docs/families.md").write_text(page)
    raise SystemExit(any(result.startswith(("WRONG", "CRASHED")) for result in by_result))


if __name__ == "__main__":
    main()
