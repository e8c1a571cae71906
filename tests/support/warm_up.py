"""The last import of the server that forks starts. It does once what each start would repeat.

Only other libraries are warmed up: a forked start finds our own package as an import leaves it.
"""

import contextlib
import gc
import importlib

# These are imported at their first use, and not every supported release has them.
_LATE_IMPORTS = """
    pydantic.plugin._loader pydantic.type_adapter rich.console rich.progress sympy.tensor.tensor
    torch._inductor.compiler_bisector torch.export._trace torch.export._unlift
"""
for name in _LATE_IMPORTS.split():
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

# Loading the first model builds this table, which compiles 700 regular expressions.
with contextlib.suppress(ImportError):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")

# A garbage collection would otherwise visit all that is imported, and so copy each of its pages.
gc.freeze()
