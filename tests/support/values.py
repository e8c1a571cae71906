"""Kinds of value, what may hold them, and where a model may reach them, as source text."""

import builtins
import contextlib
import importlib
import sys
from pathlib import Path
from unittest.mock import patch

from support.processes import write

# How to make a value of a limit, and how to get the limit back.
VALUES = {
    "int": ("{}", "{}"),
    "str": ("str({})", "int({})"),
    "bytearray": ("bytearray([{}])", "{}[0]"),
    "array": ("array.array('i', [{}])", "{}[0]"),
    "numpy": ("numpy.full(2, {})", "int({}[1])"),
    "numpy objects": ("numpy.array([[{}], None], dtype=object)", "{}[0][0]"),
    "numpy scalar": ("numpy.float32({})", "float({})"),
    "decimal": ("decimal.Decimal({})", "int({})"),
    "fraction": ("fractions.Fraction({})", "int({})"),
    "date": ("datetime.date(2020, 1, {})", "{}.day"),
    "datetime": ("datetime.datetime(2020, 1, 1, {})", "{}.hour"),
    "path": ("pathlib.Path(str({}))", "int({}.name)"),
    "pattern": ("re.compile('a' * {})", "len({}.pattern)"),
    "range": ("range({})", "len({})"),
    "slice": ("slice({})", "{}.stop"),
    "set of tuples": ("set([({},)])", "min({})[0]"),
    "enum": ("enum.Enum('Limit', [('IT', {})]).IT", "{}.value"),
    "class": ("type('Limit', (), dict(_it={}))", "{}._it"),
    "int subclass": ("Tagged({})", "{}.tag"),
    "exception": ("ValueError({})", "{}.args[0]"),
    "itemgetter": ("operator.itemgetter({})", "{}(range(20))"),
    "iterator": ("itertools.repeat({})", "next({})"),
    "generator": ("(n for n in [{}] * 999)", "next({})"),
    "buffer": ("io.StringIO(str({}))", "int({}.getvalue())"),
    "memoryview": ("memoryview(bytearray([{}]))", "{}[0]"),
    "ctypes": ("ctypes.c_int({})", "{}.value"),
    "file": ("saved({})", "int(open({}).read())"),
    "torch's file": ("pickled({})", "torch.load({})"),
    "file's size": ("functools.partial(os.stat, padded({}))", "{}().st_size"),
    "variable": ("exported({})", "int(os.environ[{}])"),
    "all variables": ("exported({})", "int(dict(os.environ)[{}])"),
    "module": ("as_module({})", "{}.limit"),
    "set": ("set([{}])", "min({})"),
    "key": ("dict([('a' * {}, None)])", "len(min({}))"),
    "order": ("ordered({})", "next(iter({}))"),
    "large array": ("numpy.full(2**14, {})", "int({}[1])"),
    "huge array": ("numpy.full(2**20, {})", "int({}[1])"),
    "tensor's shape": ("torch.ones({})", "{}.shape[0]"),
    "method": ("with_method({})", "{}.get()"),
    "inherited method": ("type('Child', (type(with_method({})),), dict())()", "{}.get()"),
    "instance's class": ("with_method({})", "{}.get()"),
    "instance's dict": ("with_attribute({})", "{}.it"),
    "absent attribute": ("with_attribute({})", "getattr({0}, 'other', {0}.it)"),
    "code": ("returning({})", "{}()"),
    "keyword default": ("with_keyword({})", "{}()"),
    "log level": ("logger({})", "{}.getEffectiveLevel()"),
    "logger's attribute": ("logger({})", "{}.level"),
}
# What no call can check. `capture` takes it only with an `extra_key`.
UNCHECKED = {
    *("exception", "iterator", "generator", "buffer", "memoryview", "ctypes", "file", "module"),
    *("torch's file", "file's size"),
    *("all variables", "huge array", "computed global", "sys.modules", "import_module"),
}
# How to change a value in place, to the limit `new`.
CHANGES = {
    **dict.fromkeys(("bytearray", "array", "memoryview"), "{}[0] = new"),
    **dict.fromkeys(("numpy", "large array", "huge array"), "{}[1] = new"),
    **dict.fromkeys(("variable", "all variables"), "exported(new)"),
    **dict.fromkeys(("log level", "logger's attribute"), "logger(new)"),
    **dict.fromkeys(("method", "inherited method"), "type({}).get = lambda self: new"),
    "numpy objects": "{}[0][0] = new",
    "class": "{}._it = new",
    "int subclass": "{}.tag = new",
    "exception": "{}.args = (new,)",
    "buffer": "{0}.seek(0); {0}.write(str(new))",
    "ctypes": "{}.value = new",
    "file": "saved(new)",
    "torch's file": "pickled(new)",
    "file's size": "padded(new)",
    "module": "{}.limit = new",
    "set": "{0}.clear(); {0}.add(new)",
    "key": "{0}.clear(); {0}['a' * new] = None",
    "order": "{}.move_to_end(new, last=False)",
    "tensor's shape": "{}.data = torch.ones(new)",
    "instance's class": "{}.__class__ = type(with_method(new))",
    "instance's dict": "{}.__dict__ = dict(it=new)",
    "absent attribute": "{}.other = new",
    "code": "{}.__code__ = returning(new).__code__",
    "keyword default": "{}.__kwdefaults__['it'] = new",
}
HOLDERS = {
    "list": ("[0, {}]", "{}[1]"),
    "tuple keys": ("dict([((0, 0), {}), ((0, 1), 1)])", "{}[0, 0]"),
    "keys that look alike": ("dict([(1, {}), ('1', 0)])", "{}[1]"),
    "deque": ("collections.deque([{}])", "{}[0]"),
    "default factory": ("collections.defaultdict(constant({}))", "{}.default_factory()"),
    "mapping proxy": ("types.MappingProxyType(dict(it={}))", "{}['it']"),
    "namespace": ("types.SimpleNamespace(it={})", "{}.it"),
    "named tuple": ("Pair(0, {})", "{}.second"),
    "slots": ("Slotted({})", "{}.get()"),
    "closure": ("constant({})", "{}()"),
    "bound method": ("[{}].__getitem__", "{}(0)"),
    "partial": ("functools.partial(identity, {})", "{}()"),
    "weak reference": ("weakly({})", "{}().get()"),
    "context variable": ("contextvars.ContextVar('it', default={})", "{}.get()"),
    "thread local": ("local({})", "{}.it"),
    "cache": ("cached({})", "{}()"),
}
# How to put the value `new` into a holder.
REPLACEMENTS = {
    **dict.fromkeys(("list", "keys that look alike"), "{}[1] = new"),
    **dict.fromkeys(("namespace", "thread local"), "{}.it = new"),
    "tuple keys": "{}[0, 0] = new",
    "deque": "{}.appendleft(new)",
    "default factory": "{}.default_factory = constant(new)",
    "mapping proxy": "gc.get_referents({})[0]['it'] = new",
    "slots": "{}.__init__(new)",
    "closure": "{}.__closure__[0].cell_contents = new",
    "bound method": "{}.__self__[0] = new",
    "weak reference": "{}().__init__(new)",
    "context variable": "{}.set(new)",
}
# A statement that puts `value` there, and an expression of `forward` that finds it.
PLACES = {
    "attribute": ("model.it = value", "self.it"),
    "an exempt name": ("model.eos_token_id = value", "self.eos_token_id"),
    "an exempt attribute": (
        "model.it = transformers.PreTrainedConfig(); vars(model.it)['_name_or_path'] = value",
        "self.it._name_or_path",
    ),
    "an exempt attribute by a computed name": (
        "model.it = transformers.PreTrainedConfig(); vars(model.it)['_name_or_path'] = value",
        "getattr(self.it, 'htap_ro_eman_'[::-1])",
    ),
    "a layer's by a computed name": (
        "vars(model.inner)['_is_hf_initialized'] = value",
        "operator.attrgetter('_'.join(['', 'is', 'hf', 'initialized']))(self.inner)",
    ),
    "a class's by a computed name": ("Model.kept = [value]", "getattr(self, 'tpek'[::-1])[0]"),
    "attribute of a global": ("globals()['BOX'] = with_attribute(value)", "BOX.it"),
    "shadowed builtin": ("globals()['ascii'] = value", "ascii"),
    "assigned global": ("assign(value)", "ASSIGNED"),
    "submodule": ("model.inner.it = value", "self.inner.it"),
    "weight": ("model.inner.weight.it = value", "self.inner.weight.it"),
    "class": ("Model._it = staticmethod(constant(value))", "self._it()"),
    "installed class": ("library.Base._it = [value]", "self._it[0]"),
    "installed method": ("library.Base.helper = lambda self: value", "self.helper()"),
    "installed table": ("library.TABLE['it'] = value", "library.look_up()"),
    "global": ("globals()['IT'] = value", "IT"),
    "computed global": ("globals()['IT'] = value", "globals()['I' + 'T']"),
    "late import": ("library.IT = value", "import_late()"),
    "sys.modules": ("library.IT = value", "sys.modules['library'].IT"),
    "import_module": ("library.IT = value", "importlib.import_module('library').IT"),
    "builtin": ("builtins.IT = value", "IT"),
    "default argument": ("with_default.__defaults__ = (value,)", "with_default()"),
    "function attribute": ("identity.it = value", "identity.it"),
    "decorated": ("model.it = torch.no_grad()(constant(value))", "self.it()"),
}
LIBRARY = """
    import torch
    TABLE = {}
    class Base(torch.nn.Module):
        def helper(self): ...
    def look_up():
        return TABLE["it"]
    """
PROGRAM = """
    import array, builtins, collections, contextvars, ctypes, datetime, decimal, enum, fractions
    import functools, gc, importlib, io, itertools, logging, operator, os, pathlib, re, sys
    import threading, types, weakref, numpy, torch, transformers, library

    Pair, KEPT = collections.namedtuple("Pair", "first second"), []
    class Tagged(int):
        def __new__(cls, tag):
            self = super().__new__(cls)
            self.tag = tag
            return self
    class Slotted:
        __slots__ = ("__it", "__weakref__")
        def __init__(self, it): self.__it = it
        def get(self): return self.__it
    def identity(it): return it
    def constant(it): return lambda: it
    def with_default(it=None): return it
    def import_late():
        from library import IT
        return IT
    def saved(limit):
        pathlib.Path(__file__).with_name("limit").write_text(str(limit))
        return str(pathlib.Path(__file__).with_name("limit"))
    def pickled(limit):
        torch.save(limit, path := saved(limit))
        return path
    def padded(limit): return saved("a" * limit)
    def exported(limit):
        os.environ["LIMIT"] = str(limit)
        return "LIMIT"
    def as_module(limit):
        module = types.ModuleType("made")
        module.limit = limit
        return module
    def weakly(it):
        KEPT.append(Slotted(it))
        return weakref.ref(KEPT[-1])
    def local(it):
        held = threading.local()
        held.it = it
        return held
    def assign(it):
        global ASSIGNED
        ASSIGNED = it
    def ordered(first):
        return collections.OrderedDict.fromkeys([first, *range(20)])
    def with_method(it): return type("Made", (), dict(get=lambda self: it))()
    class Plain: ...
    def with_attribute(it):
        made = Plain()
        made.it = it
        return made
    def with_keyword(default): return lambda *, it=default: it
    def returning(it): return eval("lambda: " + str(it))
    def logger(level):
        logging.getLogger("limit").setLevel(level)
        return logging.getLogger("limit")
    def cached(it):
        once = [it]
        function = functools.cache(lambda: once.pop())
        function()
        return function

    class Model(library.Base):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(1, 1)
        def forward(self, x):
            limit = {limit}
            {write}
            return x.clamp(max=limit)
        def change(self, new):
            model = self
            {change}
    def build(limit):
        model, value = Model(), {value}
        {store}
        return model
    """


def program(value, holders, place, depth=0, write=""):
    """Its `change` works `depth` levels below the place, or as far below it as it can."""
    store, found = PLACES[place]
    made = [VALUES[value][0].format("{0}")]  # the value, and then each holder around it
    for holder in holders:
        made.append(HOLDERS[holder][0].format(made[-1]))
    changes = [f"value = {made[-1].format('new')}; {store}"]
    for holder, content in zip(reversed(holders), reversed(made[:-1]), strict=True):
        if holder in REPLACEMENTS:
            changes.append(f"new = {content.format('new')}; {REPLACEMENTS[holder].format(found)}")
        found = HOLDERS[holder][1].format(found)
    if value in CHANGES:
        changes.append(CHANGES[value].format(found))
    return PROGRAM.format(
        value=made[-1].format("limit"),
        store=store,
        limit=VALUES[value][1].format(found),
        change=changes[min(depth, len(changes) - 1)],
        write=write,
    )


@contextlib.contextmanager
def started(folder, source, limit):
    """The model of a program that has been imported anew, as in another process."""
    (site := Path(folder, "site-packages")).mkdir(exist_ok=True)
    write(site / "library.py", LIBRARY)
    write(Path(folder, "program.py"), source)
    with (
        patch.object(sys, "path", [str(folder), str(site), *sys.path]),
        patch.object(sys, "dont_write_bytecode", True),
        patch.dict("os.environ"),
        patch.object(builtins, "IT", None, create=True),
    ):
        importlib.invalidate_caches()
        try:
            yield importlib.import_module("program").build(limit)
        finally:
            del sys.modules["program"], sys.modules["library"]
