"""After a full start: writing down what a direct start needs, or why there can be none."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor

from graph_backend import devices
from graph_backend._log import logger
from graph_backend.cache import harmless
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.key import digest, digest_json
from graph_backend.cache.manifest import Blob, Files
from graph_backend.devices import npu
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import DYNAMIC
from graph_backend.runner.start.base import NotDirectError
from graph_backend.runner.start.direct import chat_template, installation, probe, tokenizer, weights
from graph_backend.runner.start.direct.lookup import DirectLookup, unsure, weight_reads
from graph_backend.runner.start.direct.recipe import (
    RECIPE,
    TENSORS,
    TOKENIZER,
    Recipe,
    RecordedGraph,
)
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.runner.start.full import FullStart

_MAX_BUFFER_BYTES = 64 * 2**20  # such as rotary tables, which no checkpoint holds
_UNEXPECTED = "it cannot be recorded"


def record(lookup: DirectLookup, start: FullStart, dummy_runs: DummyRuns, limits: Sizes) -> None:
    """`limits` are the most tokens and sequences in a prefill. No fault here stops the start."""
    try:
        with unsure(_UNEXPECTED):
            _record(lookup, start, dummy_runs, limits)
    except NotDirectError as error:
        logger.info("the next start cannot be a direct one, since %s", error)
    installation.end_own_use()


def _record(lookup: DirectLookup, start: FullStart, dummy_runs: DummyRuns, limits: Sizes) -> None:
    checkpoint = start.checkpoint.files
    checkpoint.require_unchanged()
    key, spec = lookup.key(checkpoint), start.loaded[0].spec
    of_weights = weight_reads(checkpoint)
    # As they were loaded: the largest first, so that the others fit into its device memory.
    graphs = [
        (loaded.graphs[size], loaded.spec.dynamic.sizes if size == DYNAMIC else ())
        for loaded in start.loaded
        for size in sorted(loaded.graphs, reverse=True)
        if loaded.spec.dynamic
    ]
    reads: dict[str, str] = {}
    files: Files = {}
    failure, obstacle, host_bytes = None, None, 0
    try:
        with unsure(_UNEXPECTED):
            _require_self_contained([graph for graph, _ in graphs], lookup.compiler.name, limits)
            files, host_bytes = _files(lookup, start, graphs, dummy_runs)
            of_entries = {name for graph, _ in graphs for name in graph.manifest.reads}
            reads = installation.reads(of_entries, lookup.process.since) | of_weights
    except NotDirectError as error:
        # Another library's error may quote anything, so only our own words are stored.
        files, failure, obstacle = {}, error, _UNEXPECTED if error.__cause__ else str(error)
    checkpoint.require_unchanged()
    assert spec.kv_plan
    made = DirectRecord(
        # The sources stay out: they are of all modules that this process happens to have imported.
        id=digest_json([key.digest, spec.kv_plan, of_weights]),
        key=key.digest,
        model=harmless.label(str(spec.label)),
        kv_plan=spec.kv_plan,
        ingredients=dict(key.ingredients),
        reads=reads,
        entries={graph.manifest.id: graph.manifest.key for graph, _ in graphs},
        files={name: Blob.of(content) for name, content in files.items()},
        host_bytes=0 if obstacle else host_bytes,
        obstacle=obstacle,
    )
    lookup.store.publish(made, files)
    if failure:
        raise failure


def _require_self_contained(graphs: Sequence[Graph], compiler: str, limits: Sizes) -> None:
    """With no model, nothing can be traced, built or run eagerly."""
    for graph in graphs:
        if graph.manifest.traced_graph:
            raise NotDirectError("only tracing the model tells whether its graphs still hold")
        if graph.manifest.compiler != compiler:
            raise NotDirectError(f"its graphs were not built with {compiler}")
    prefills = [graph for graph in graphs if graph.manifest.batch_size == DYNAMIC]
    max_tokens, max_sequences = limits
    for sequences in range(1, max_sequences + 1):
        for tokens in range(sequences, max_tokens + 1):
            if not any(graph.holds_for(tokens, sequences) for graph in prefills):
                raise NotDirectError(f"a prefill of {tokens} tokens has no graph yet")


def _files(
    lookup: DirectLookup,
    start: FullStart,
    graphs: Sequence[tuple[Graph, Sizes]],
    dummy_runs: DummyRuns,
) -> tuple[Files, int]:
    """The record's files, and the bytes that the weights will take on the host."""
    checkpoint = start.checkpoint.files
    if start.checkpoint.has_adapter:
        raise NotDirectError("it has an adapter, which needs peft")
    if not all(name in checkpoint.safetensors for name in checkpoint.weights):
        raise NotDirectError("its weights are not in model.safetensors, or in shards of it")
    known = {path: tensor for loaded in start.loaded for path, tensor in loaded.tensors.items()}
    tensors = {path: known[path] for graph, _ in graphs for path in graph.calling.weights}
    flat = [tensor for cache in start.model_steps.caches for tensor in cache]
    places = {id(tensor): place for place, tensor in enumerate(flat)}
    caches = {path: places[id(tensor)] for path, tensor in tensors.items() if id(tensor) in places}
    for calling in (graph.calling for graph, _ in graphs):
        written = (
            calling.weights[at] for at in calling.written_inputs if at < len(calling.weights)
        )
        if other := next((path for path in written if path not in caches), None):
            raise NotDirectError(f"the model writes to {other}")
    device = lookup.device.torch_device
    others = {path: tensor for path, tensor in tensors.items() if path not in caches}
    described, buffers = _weights(others, weights.PartFinder(checkpoint.tensors()), device)
    host_bytes = weights.host_bytes(described, device)
    with devices.selected(device):
        results = probe.run(graphs, tensors, start.loaded[0].spec, dummy_runs)
    plain = None if start.text.tokenizer is None else tokenizer.as_plain(start.text.tokenizer)
    if plain and (template := plain[1].chat_template):
        hashed = plain[1].model_copy(update={"chat_template": digest(template)})
        plain = (plain[0], hashed) if template in chat_template.all_in(checkpoint) else None
    recipe = Recipe(
        facts=start.model_facts,
        max_model_len=start.max_model_len,
        vocab_size=start.text.vocab_size,
        has_tokenizer=start.text.tokenizer is not None,
        tokenizer=plain[1] if plain else None,
        step_bytes=start.measured_step_bytes,
        weights=described,
        caches=caches,
        graphs=[RecordedGraph(id=graph.manifest.id, sizes=sizes) for graph, sizes in graphs],
    )
    files = {RECIPE: recipe.encode(), TENSORS: safetensors.torch.save(buffers | results)}
    return files | ({TOKENIZER: plain[0]} if plain else {}), host_bytes


def _weights(
    tensors: Mapping[str, Tensor], finder: weights.PartFinder, device: torch.device
) -> tuple[list[weights.Weight], dict[str, Tensor]]:
    """And the buffers that are not from the checkpoint. No parameter ever enters the cache."""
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
            weights.Weight(
                paths=paths,
                shape=list(tensor.shape),
                dtype=dtype,
                is_parameter=is_parameter,
                is_nz=tiling == npu.NZ,
                **origin or {"parts": []},
            )
        )
    return described, buffers
