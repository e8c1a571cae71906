"""A float32 model on a CPU keeps its matrices in the checkpoint's bfloat16 or float16."""

import pytest
import safetensors.torch
import torch
from support.models import (
    FAMILIES,
    save_family,
    save_tiny,
    shared_cache,
    stock_tokens,
    token_prompts,
)
from support.processes import cli, write

import graph_backend

PROMPTS = token_prompts(40, 3, 9)


def saved_in(dtype, folder, family="llama", but=(), **config):
    save_tiny(folder, family, **FAMILIES.get(family, {}) | config)
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    cast = {name: each if name in but else each.to(dtype) for name, each in tensors.items()}
    safetensors.torch.save_file(cast, path, {"format": "pt"})
    return folder


def served(model, **options):
    """Checks the tokens, and returns the dtypes of the matrices that the graphs read."""
    runner = graph_backend.ModelRunner(
        model,
        additional_config={"enable_graph_mode": True},
        batch_sizes=[4],
        cache_dir=shared_cache(),
        **options,
    )
    replies = runner.generate(PROMPTS, 8)
    assert [each.token_ids for each in replies] == stock_tokens(model, PROMPTS, 8)
    loaded = runner._engine.loaded
    assert {graph.calling.precision for graph in loaded.graphs.values()} == {"float32"}
    used = (loaded.tensors[path] for path in loaded.graphs[4].calling.weights)
    return [each.dtype for each in used if isinstance(each, torch.nn.Parameter) and each.ndim > 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_tokens_are_those_of_float32(dtype, tmp_path):
    assert set(served(saved_in(dtype, tmp_path / "model"), dtype="float32")) == {dtype}


def test_experts_are_narrow_too(tmp_path):
    dtypes = served(saved_in(torch.bfloat16, tmp_path / "model", "qwen3_moe"))
    assert dtypes.count(torch.float32) == 2  # each layer's router


def test_a_model_that_asks_for_a_weights_dtype_is_still_checked_as_float32(tmp_path):
    model = saved_in(torch.bfloat16, tmp_path / "model", "hunyuan_v1_moe", head_dim=16)
    assert set(served(model)) == {torch.bfloat16}


def test_what_is_stored_in_float32_is_never_narrowed(tmp_path):
    mixed = saved_in(torch.bfloat16, tmp_path / "mixed", but=["lm_head.weight"])
    assert served(mixed).count(torch.float32) == 1
    # Its values would all fit.
    path = mixed / "model.safetensors"
    wide = {name: t.bfloat16().float() for name, t in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(wide, path.with_name("wide"), {"format": "pt"})
    path.with_name("wide").replace(path)
    assert set(served(mixed)) == {torch.float32}


def test_a_second_model_builds_no_tuned_kernel_again(tmp_path):
    compiler = write(tmp_path / "cxx", f'#!/bin/sh\ncat *.cpp >>{tmp_path}/built\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    for family in ("llama", "qwen3_moe"):
        model = save_family(tmp_path / family, family, num_hidden_layers=1)
        cli("warm", "--model", model, "--batch-sizes", "1", env={"CXX_COMPILER": compiler}).ok()
    built = (tmp_path / "built").read_text()
    assert [built.count(f"const char* {name}(") for name in ("linear", "paged_attention")] == [1, 1]
