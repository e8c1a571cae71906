"""The store under any order of events, and under a writer that stops at any point."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from support import caches
from support.processes import script, write

from graph_backend.cache.layered import Cache
from graph_backend.cache.prune import Selection, prune

names = st.integers(0, 3)


def entry(name):
    return caches.entry(
        name, pieces=[b"shared", f"half {name % 2}".encode(), f"own {name}".encode()]
    )


def load(root, name):
    return caches.load(Cache(root), name)


def publish(root, name):
    Cache(root).publish(entry(name).record, entry(name).files)


def damaged(root):
    store = Cache(root).root
    store.check(listing := store.survey("entries"))
    return listing.faults


class Crash(BaseException):
    pass


class Events(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.store = Cache(self.root).root
        self.promised, self.users, self.is_damaged = set(), {}, False
        (self.root / "notes").write_text("mine")

    def teardown(self):
        shutil.rmtree(self.root)

    @rule(name=names)
    def publish(self, name):
        publish(self.root, name)
        self.promised.add(name)
        self.users.pop(name, None)  # it is a new file

    @rule(name=names)
    def use(self, name):
        if found := caches.load(user := Cache(self.root), name):
            self.users[name] = user
            user.mark_used(found.record, user)

    @rule(name=names, renames=st.integers(0, 14))
    def crash(self, name, renames):
        left, real = itertools.count(renames, -1), os.replace

        def replace(*paths):
            if not next(left):
                raise Crash
            real(*paths)

        with patch("os.replace", replace), contextlib.suppress(Crash):
            publish(self.root, name)
        self.users.pop(name, None)

    @rule(index=st.integers(0, 99), content=st.none() | st.binary(max_size=9))
    def damage(self, index, content):
        if found := sorted(caches.files(self.root, "entries", "objects", "pieces")):
            path = self.root / found[index % len(found)]
            path.unlink() if content is None else path.write_bytes(content)
            harmed = {n for n in self.promised if path.stem in entry(n).record.encode().decode()}
            self.promised -= harmed
            self.users = {name: user for name, user in self.users.items() if name not in harmed}
            self.is_damaged = True

    @rule(limit=st.none() | st.integers(0, 4000))
    def prune(self, limit):
        planned = prune(self.store, Selection(max_size=limit), dry_run=True)
        done = prune(self.store, Selection(max_size=limit))
        assert done == planned
        assert limit is None or done.remaining_bytes <= limit or done.in_use
        removed = {int(each.record.ingredients["name"]) for each in done.removed}
        assert not removed & self.users.keys()
        self.promised -= removed
        self.is_damaged = False

    @invariant()
    def what_loads_is_what_was_published(self):
        assert self.is_damaged or not damaged(self.root)
        for name in self.promised:
            assert load(self.root, name) == entry(name)
        assert (self.root / "notes").read_text() == "mine"

    @rule(name=names)
    def load(self, name):
        assert load(self.root, name) in (None, entry(name))


TestCache = Events.TestCase
TestCache.settings = settings(max_examples=40, stateful_step_count=25)


def test_a_writer_that_dies_at_each_file_operation_in_turn(tmp_path):
    program = write(
        tmp_path / "writer.py",
        """
        import os, pathlib, sys
        from support import caches
        from graph_backend.cache.layered import Cache
        store, left = Cache(pathlib.Path(sys.argv[1])), [int(sys.argv[2])]
        entry = caches.entry(1, pieces=[b"shared", b"half 1", b"own 1"])
        entry.record.encode()
        def count_down(event, given):
            if event in ("open", "os.rename", "os.remove", "fcntl.flock"):
                left[0] -= 1
                if left[0] < 0:
                    os._exit(9)
        sys.addaudithook(count_down)
        store.publish(entry.record, entry.files)
        os._exit(0)
        """,
    )
    for operations in itertools.count():
        publish(root := tmp_path / str(operations), 0)
        code = script(program, root, operations).code
        assert not damaged(root)
        assert (load(root, 0), load(root, 1) or entry(1)) == (entry(0), entry(1))
        publish(root, 1)
        assert load(root, 1) == entry(1)
        if code != 9:
            break
    assert (code, operations > 20) == (0, True)
