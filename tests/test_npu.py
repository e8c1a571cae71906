"""The real thing. These need an NPU: `make test-npu`."""

import pytest
import torch
from support.models import SMOL
from support.processes import CLI, fresh

import graph_backend

pytestmark = pytest.mark.npu
compilers = pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])


def test_the_self_test_passes():
    checks = fresh(*CLI, "doctor", "--self-test", "--json").json["checks"]
    assert "self-test of torchair" in {check["name"] for check in checks}


@compilers
def test_a_real_model_gives_eager_tokens_cold_and_warm(compiler):
    options = ["--model", SMOL, "--device", "npu", "--dtype", "float16", "--max-model-len", 512]
    options += ["--batch-sizes", "1,4", "--compiler", compiler, "--max-tokens", 8, "--json"]
    options += ["--prompt", "1, 2, 3, 4, 5,", "--prompt", "A B C D E F"]
    expected = fresh(*CLI, "generate", *options, "--enforce-eager").tokens
    for status in ("compiled", "hit"):
        done = fresh(*CLI, "generate", *options)
        assert (done.statuses, done.tokens) == ([status] * 2, expected)


@compilers
def test_the_backend(compiler):
    import torch_npu  # noqa: F401

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.SiLU()).to("npu")
    x, before = torch.randn(4, 64).to("npu"), graph_backend.stats()["compiles"]
    with torch.no_grad():
        fast = torch.compile(model, backend="ascend_graph", options={"compiler": compiler})
        torch.testing.assert_close(fast(x).cpu(), model(x).cpu(), rtol=1e-2, atol=1e-2)
    assert graph_backend.stats()["compiles"] == before + 1
