"""Where MOCK_NPU_COMPILES names a file, each compile of the engine's adds a line to it."""

import os
import sys


def compiled(kind, name):
    if path := os.environ.get("MOCK_NPU_COMPILES"):
        with open(path, "a") as file:
            file.write(f"{kind} {name}\n")


def calls(owner, name, kind):
    original = getattr(owner, name)

    def recorded(*arguments, **keywords):
        compiled(kind, name)
        return original(*arguments, **keywords)

    setattr(owner, name, recorded)


def this_process():
    if "vllm.model_executor.models.registry" in sys.orig_argv:
        compiled("inspection", "of a model")
