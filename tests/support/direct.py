"""Direct starts in the test's own process, which has imported transformers and patches nothing."""

from pathlib import Path
from unittest import mock

import torch

from graph_backend import ModelRunner
from graph_backend.runner.start.direct import installation
from support.models import token_prompts


def start(model, **options):
    given = {"compiler": "fx", "batch_sizes": [2], "device": "cpu"} | options
    if hasattr(torch.nn.Module, "smart_apply"):
        del torch.nn.Module.smart_apply  # transformers adds it, whenever it is missing
    with mock.patch.object(installation, "has_imported_transformers", lambda: False):
        return ModelRunner(model, additional_config={"enable_graph_mode": True}, **given)


def why_full(runner):
    return runner._engine.why_not_direct


def replies(runner):
    """With log probabilities, which show a wrong weight that no token would."""
    return runner.generate([*token_prompts(3, 21), "héllo"], 6, logprobs=2)


def assert_direct_and_equal(model, **options):
    full = start(model, **options)
    direct = start(model, **options)
    assert (why_full(direct), bool(why_full(full))) == (None, True)
    assert replies(direct) == replies(full)
    return direct


def mapped_below(*folders):
    """The files that this process has mapped. A write to one would change its memory."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if any(f"{folder}/" in line for folder in folders)]


def overwrite(folder, other):
    """As `cp` does it, so in place."""
    for path in folder.iterdir():
        path.write_bytes((other / path.name).read_bytes())
