"""Reading a function's bytecode: its digest, and the names that each of its lines refers to."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from graph_backend.cache.key import digest

_NESTED = (CodeType, frozenset)  # constants whose repr differs between processes
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_GLOBAL_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")


def code_digest(code: CodeType) -> str:
    """Hashes the code that runs, which is not the file's if that was edited after the import."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount
    constants = [_constant(each) if type(each) in _NESTED else each for each in code.co_consts]
    text = repr((names, code.co_kwonlyargcount, constants))
    handlers = getattr(code, "co_exceptiontable", b"")  # part of the code itself in Python 3.10
    return digest(code.co_code + handlers + text.encode(errors="backslashreplace"))


def _constant(value: CodeType | frozenset[object]) -> tuple[str, object]:
    if isinstance(value, CodeType):
        return "code", code_digest(value)
    return "set", sorted(map(repr, value))


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of the functions and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


@dataclass
class Line:
    """The names that one line refers to. A dotted name is a list of its parts."""

    globals: list[list[str]] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)  # modules; a relative one starts with dots
    imported: list[tuple[str, list[str]]] = field(default_factory=list)  # a module, a name in it
    words: set[str] = field(default_factory=set)  # attributes, and strings that may name one
    compares_identities: bool = False  # other than with None and its like


def all_globals(code: CodeType) -> list[str]:
    """Returns each dotted global that the code names, whether or not its line ever runs."""
    every_line = (line for each in with_nested(code) for line in lines(each).values())
    return sorted({".".join(dotted) for line in every_line for dotted in line.globals})


def lines(code: CodeType) -> dict[int, Line]:
    steps, numbers = _steps(code)
    bindings = _import_bindings(steps)
    found: dict[int, Line] = defaultdict(Line)
    open_names: list[list[str]] = []  # the dotted names that an attribute would continue
    for index, (step, number) in enumerate(zip(steps, numbers, strict=True)):
        line = found[number]
        if step.opname in _ATTRIBUTE_LOADS:
            line.words.add(step.argval)
            for name in open_names:
                name.append(step.argval)
            continue
        open_names = []
        if step.opname in _GLOBAL_LOADS:
            open_names = [[step.argval]]
            line.globals += open_names
        elif step.opname in _GLOBAL_WRITES:  # what has been described can be put back
            line.globals.append([step.argval])
        elif step.opname in ("LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"):
            line.words.add(step.argval)
        elif step.opname == "LOAD_CONST":
            constants = step.argval if isinstance(step.argval, tuple) else [step.argval]
            line.words.update(each for each in constants if isinstance(each, str))
        elif step.opname == "IS_OP":
            line.compares_identities |= steps[index - 1].opname != "LOAD_CONST"
        elif step.opname == "IMPORT_NAME":
            line.imports.append(_module(steps, index))
        elif "LOAD_FAST" in step.opname or step.opname in ("LOAD_DEREF", "LOAD_CLOSURE"):
            for variable in _variables(step):
                uses = [(module, list(name)) for module, name in bindings.get(variable, ())]
                line.imported += uses
                open_names = [name for _, name in uses]
        elif step.opcode in dis.hasname and step.opname.startswith("LOAD_"):
            raise NotImplementedError(step.opname)  # a later Python's way to read a name
    return dict(found)


def _steps(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    """Returns the instructions, and the line number of each."""
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    steps, numbers = [], []
    for step in dis.get_instructions(code):
        number = starts.get(step.offset) or number
        if step.opname != "EXTENDED_ARG":
            steps.append(step)
            numbers.append(number)
    return steps, numbers


def _import_bindings(steps: list[dis.Instruction]) -> dict[str, list[tuple[str, list[str]]]]:
    """Maps each local variable that an import sets to the module and the dotted name in it."""
    bindings = defaultdict(list)
    module, name, is_from, is_on_stack = "", list[str](), False, False
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            is_from = steps[index - 1].argval is not None
            module = _module(steps, index) if is_from else step.argval.partition(".")[0]
            name, is_on_stack = [], True
        elif step.opname == "IMPORT_FROM":
            name, is_on_stack = [step.argval] if is_from else [*name, step.argval], True
        elif is_on_stack and step.opname.startswith("STORE_"):
            bindings[_variables(step)[0]].append((module, name))
            is_on_stack = False
    return bindings


def _module(steps: list[dis.Instruction], index: int) -> str:
    level = steps[index - 2].argval
    return str("." * level + steps[index].argval)


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may name two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
