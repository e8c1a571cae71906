"""Writes down, after a full start, what a direct start needs or why there can be none."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from graph_backend import devices
from graph_backend._log import logger
from graph_backend.devices import npu
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.spec import DYNAMIC
from graph_backend.runner.engine import Engine
from graph_backend.runner.start.direct import installation, tokenizer, weights
from graph_backend.runner.start.direct.layout import RECIPE, HeadRows, Part, Weight, host_bytes
from graph_backend.runner.start.direct.lookup import DirectLookup, full_start_if
from graph_backend.runner.start.direct.recipe import (
    TENSORS,
    TOKENIZER,
    Contents,
    Recipe,
    RecordedGraph,
    probe,
)
from graph_backend.runner.start.direct.weights import Stored
from graph_backend.runner.start.full import FullSource
from graph_backend.runner.start.source import NotDirectError

_MAX_BUFFER_BYTES = 64 * 2**20  # such as rotary tables, which no checkpoint holds
_PEEKED = 8  # values, which tell most tensors apart with no need to read them
_UNEXPECTED = "it cannot be recorded"
_NOT_DIRECT = "the next start cannot be a direct one, since %s"


def record(lookup: DirectLookup, source: FullSource, engine: Engine) -> None:
    """No fault here stops the start."""
    graphs = [graph for loaded in source.loaded for graph in loaded.graphs.values()]
    contents: Contents | str
    try:
        with full_start_if(_UNEXPECTED):
            _require_self_contained(graphs, lookup.compiler.name, engine)
            contents = _contents(lookup, source, engine, graphs)
    except NotDirectError as error:
        logger.info(_NOT_DIRECT, error)
        # Another library's error may quote anything, so only our own words are stored.
        contents = _UNEXPECTED if error.__cause__ else str(error)
    try:
        with full_start_if(_UNEXPECTED):
            entries = [graph.record for graph in graphs]
            lookup.publish(source.checkpoint.files, engine.kv_cache.plan.id, entries, contents)
    except NotDirectError as error:
        logger.info(_NOT_DIRECT, error)


def _require_self_contained(graphs: Sequence[Graph], compiler: str, engine: Engine) -> None:
    """With no model, nothing can be traced, built or run eagerly."""
    for graph in graphs:
        if graph.record.traced_graph:
            raise NotDirectError("only tracing the model tells whether its graphs still hold")
        if graph.record.compiler != compiler:
            raise NotDirectError(f"its graphs were not built with {compiler}")
    prefills = [graph for graph in graphs if graph.record.batch_size == DYNAMIC]
    for sequences in range(1, engine.max_rows + 1):
        for tokens in range(sequences, engine.max_prefill_tokens + 1):
            if not any(graph.holds_for(tokens, sequences) for graph in prefills):
                raise NotDirectError(f"a prefill of {tokens} tokens has no graph yet")


def _contents(
    lookup: DirectLookup, source: FullSource, engine: Engine, graphs: Sequence[Graph]
) -> Contents:
    checkpoint, device, text = source.checkpoint.files, engine.device.torch_device, engine.text
    if source.checkpoint.has_adapter:
        raise NotDirectError("it has an adapter, which needs peft")
    if not all(name in checkpoint.safetensors for name in checkpoint.weights):
        raise NotDirectError("its weights are not in model.safetensors, or in shards of it")

    known = {path: tensor for loaded in source.loaded for path, tensor in loaded.tensors.items()}
    tensors = {path: known[path] for graph in graphs for path in graph.calling.weights}
    flat = [tensor for cache in engine.steps.caches for tensor in cache]
    places = {id(tensor): place for place, tensor in enumerate(flat)}
    caches = {path: places[id(tensor)] for path, tensor in tensors.items() if id(tensor) in places}
    for graph in graphs:
        for at, path in enumerate(graph.calling.weights):
            if at in graph.calling.written_inputs and path not in caches:
                raise NotDirectError(f"the model writes to {path}")
    others = {path: tensor for path, tensor in tensors.items() if path not in caches}
    described, buffers = _describe_weights(others, _PartFinder(checkpoint.tensors()), device)

    probed, logits = [], {}
    with devices.selected(device):
        for loaded in source.loaded:
            for size, graph in loaded.graphs.items():
                dynamic, entry_id = loaded.spec.dynamic_of(size), graph.record.id
                probed.append(RecordedGraph(id=entry_id, sizes=dynamic.sizes if dynamic else ()))
                logits[entry_id] = probe(graph, loaded, engine.dummy_runs)

    plain = None if text.tokenizer is None else tokenizer.save(text.tokenizer, checkpoint)
    recipe = Recipe(
        facts=engine.facts,
        max_model_len=text.max_model_len,
        vocab_size=text.vocab_size,
        has_tokenizer=text.tokenizer is not None,
        tokenizer=plain[1] if plain else None,
        step_bytes=source.measured_step_bytes,
        weights=described,
        caches=caches,
        graphs=probed,
    )
    files = {RECIPE: recipe.encode(), TENSORS: safetensors.torch.save(buffers | logits)}
    files |= {TOKENIZER: plain[0]} if plain else {}
    of_entries = {name for graph in graphs for name in graph.record.reads}
    reads = installation.reads(of_entries, lookup.process.since)
    return Contents(files, reads, host_bytes(described, device.type))


def _describe_weights(
    tensors: Mapping[str, Tensor], finder: "_PartFinder", device: torch.device
) -> tuple[list[Weight], dict[str, Tensor]]:
    """Also returns the buffers that the checkpoint lacks. No parameter ever enters the cache."""
    tied = defaultdict(list)
    for path, tensor in tensors.items():
        tied[id(tensor)].append(path)
    described, buffers = [], dict[str, Tensor]()
    for paths in tied.values():
        tensor = tensors[paths[0]]
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        tiling = npu.internal_format(tensor) if tensor.device.type == "npu" else None
        is_plain = tensor.is_contiguous() and tensor.device == device and tiling in (None, npu.NZ)
        origin = finder.origin_of(tensor) if is_plain else None
        if origin is None:
            room = _MAX_BUFFER_BYTES - sum(buffer.nbytes for buffer in buffers.values())
            if is_parameter or not is_plain or tensor.nbytes > room:
                name = paths[0].removeprefix("model.model.")
                raise NotDirectError(f"loading converts {name} in a way that is not recorded")
            buffers[paths[0]] = tensor.cpu().clone()
        dtype = str(tensor.dtype).removeprefix("torch.")
        described.append(
            Weight(
                paths=paths,
                shape=list(tensor.shape),
                dtype=dtype,
                is_parameter=is_parameter,
                is_nz=tiling == npu.NZ,
                **origin or {"parts": []},
            )
        )
    return described, buffers


class _PartFinder:
    """Finds what loading did from the values, bit for bit, with no knowledge of any family."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._by_first_value: dict[torch.dtype, dict[float, list[str]]] = {}

    def origin_of(self, tensor: Tensor) -> dict[str, Any] | None:
        """Returns the fields of its `Weight` that say how it is made, or None if it cannot be."""
        values = tensor.cpu()
        for is_transposed in (False, True)[: 1 + (values.ndim == 3)]:
            made = values.mT if is_transposed else values
            if parts := self._parts_of(made):
                return {"parts": parts, "is_transposed": is_transposed}
            for name, rows in self._runs_of_heads(made):
                if _starts_with(made.flatten(), weights.head_rows(self._stored[name].read(), rows)):
                    origin = {"parts": [(name, False)], "head_rows": rows}
                    return origin | {"is_transposed": is_transposed}
        return None

    def _runs_of_heads(self, stack: Tensor) -> Iterator[tuple[str, HeadRows]]:
        """Yields the rows, at either end of a matrix's heads, that start as the stack does."""
        for name, tensor in self._stored.items() if stack.ndim == 3 else ():
            heads, rows, depth = stack.shape
            if tensor.shape[1:] == (depth,) and tensor.shape[0] % heads == 0:
                spare = tensor.shape[0] // heads - rows
                for start in (0, spare) if spare > 0 else ():
                    if _starts_with(stack[0, 0], tensor.peek(start * depth, depth)):
                        yield name, (heads, start, start + rows)

    def _parts_of(self, tensor: Tensor) -> list[Part]:
        rest, parts = tensor.flatten(), []
        while len(rest):
            part = next((each for each in self._candidates(rest) if self._fits(rest, each)), None)
            if part is None:
                return []
            parts.append(part)
            rest = rest[self._stored[part[0]].numel() :]
        return parts

    def _fits(self, values: Tensor, part: Part) -> bool:
        tensor = self._stored[part[0]]
        if tensor.numel() > len(values):
            return False
        if part[1]:
            *_, rows, columns = tensor.shape
            first = torch.cat([tensor.peek(row * columns, 1) for row in range(min(rows, _PEEKED))])
        else:
            first = tensor.peek(0, _PEEKED)
        if not _starts_with(values, first):
            return False
        return _starts_with(values, tensor.read().mT if part[1] else tensor.read())

    def _candidates(self, values: Tensor) -> Iterator[Part]:
        if values.dtype not in self._by_first_value:
            index = self._by_first_value[values.dtype] = defaultdict(list)
            # The largest first, or a tensor of ones would be made of smaller ones.
            for name, tensor in sorted(self._stored.items(), key=lambda each: -each[1].numel()):
                if tensor.numel():
                    index[tensor.peek(0, 1).to(values.dtype).item()].append(name)
        names = self._by_first_value[values.dtype].get(values[0].item(), ())
        yield from ((name, False) for name in names)
        yield from ((name, True) for name in names if len(self._stored[name].shape) > 1)


def _starts_with(values: Tensor, source: Tensor) -> bool:
    count = source.numel()
    return count <= len(values) and torch.equal(
        _bits(source.to(values.dtype)), _bits(values[:count])
    )


def _bits(tensor: Tensor) -> Tensor:
    width = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    return tensor.contiguous().flatten().view(width)
