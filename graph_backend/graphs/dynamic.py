"""The name under which the runner still makes its prefill's dispatcher."""

from dataclasses import replace
from typing import Any

from graph_backend.graphs.dispatch import Dispatcher
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.spec import DYNAMIC


def DynamicGraphSet(loaded: LoadedGraphs, load: Any, limits: Any, watch: Any) -> Dispatcher:
    prefill = replace(loaded, graphs={DYNAMIC: loaded.graphs[DYNAMIC]})
    return Dispatcher(prefill, watch, load=load, limits=limits)
