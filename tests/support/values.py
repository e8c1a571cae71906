"""Kinds of value, what may hold them, and where a model may reach them, as source text."""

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
    "memoryview": ("memoryview(bytes([{}]))", "{}[0]"),
    "ctypes": ("ctypes.c_int({})", "{}.value"),
    "file": ("saved({})", "int(open({}).read())"),
    "variable": ("exported({})", "int(os.environ[{}])"),
    "all variables": ("exported({})", "int(dict(os.environ)[{}])"),
    "module": ("as_module({})", "{}.limit"),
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
# A statement that puts `value` there, and an expression of `forward` that finds it.
PLACES = {
    "attribute": ("model.it = value", "self.it"),
    "an exempt name": ("model.eos_token_id = value", "self.eos_token_id"),
    "an exempt attribute": (
        "model.it = transformers.PreTrainedConfig(); vars(model.it)['_name_or_path'] = value",
        "self.it._name_or_path",
    ),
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
    import functools, importlib, io, itertools, operator, os, pathlib, re, sys, threading, types
    import weakref, numpy, torch, transformers, library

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
            return x.clamp(max={limit})
    def build(limit):
        model, value = Model(), {value}
        {store}
        return model
    """
