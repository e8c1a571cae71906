"""What a graph is found by, and what tells that it has become stale.

`ingredients.py` lists the key. Its largest part is the model's snapshot (`snapshot.py`), which
`describe.py` makes. `record.py` holds what a trace read beyond that, such as globals. Each fact in
either comes with the places that it was read from (`places.py`), which each call checks.
"""
