"""What a function's code is and refers to, wherever its file lies."""

import dis
import functools
from types import CodeType

from graph_backend.cache.key import digest


@functools.lru_cache(maxsize=8192)
def code_digest(code: CodeType) -> str:
    """Of the code that runs, which is not the file's if that was edited after the import."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest(f"{code.co_code.hex()} {code.co_names} {arguments} {_constant(code.co_consts)}")


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_constant, value))})"
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def references(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code loads, as dotted names, and the modules that it may import."""
    chains: list[list[str]] = []
    imports: set[str] = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    in_chain, module = False, ""
    for index, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            chains.append([step.argval])
            in_chain = True
        elif in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(step.argval)
        else:
            in_chain = False
        if step.opname == "IMPORT_NAME":
            module = "." * steps[index - 2].argval + step.argval
            imports.add(module)
        elif step.opname == "IMPORT_FROM":
            imports.add(f"{module}{'' if module.endswith('.') else '.'}{step.argval}")
    return {".".join(chain) for chain in chains}, imports
