"""Importing this makes garbage collection rare, and keeps it from what has been imported so far.

Tracing allocates much, and each full collection walks all of torch's and transformers' objects.
In a forked start, it also copies their pages.
"""

import gc

gc.freeze()
gc.set_threshold(50_000)
