"""The key of a direct start, and finding and storing its record."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence

import safetensors.torch
from torch import Tensor

from graph_backend._errors import summary
from graph_backend.cache.explain import Difference, differences, reason_of
from graph_backend.cache.key import GraphKey, digest_json
from graph_backend.cache.kinds.direct_start import DirectRecord
from graph_backend.cache.kinds.graph import GraphRecord
from graph_backend.cache.layered import COMPARED_AT_A_MISS, Cache
from graph_backend.cache.record import Files, blobs_of
from graph_backend.cache.store import Stored
from graph_backend.compilers import registry
from graph_backend.compilers.base import Compiler
from graph_backend.devices import npu
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.modes import Modes
from graph_backend.runner.start.checkpoint_files import CheckpointFiles
from graph_backend.runner.start.direct import installation
from graph_backend.runner.start.direct.layout import RECIPE
from graph_backend.runner.start.direct.recipe import TENSORS, Contents, Recipe
from graph_backend.runner.start.source import NotDirectError, Setup
from graph_backend.settings import from_variable

_NO_RECORD = "no full start has recorded this checkpoint"
# Every other setting is in the key, and so is one that is added later.
_SETTINGS_LEFT_OUT = {
    *("model", "revision"),  # the files count, wherever they lie
    *("device", "compiler"),  # they count as what they have come to mean
    *("batch_sizes", "double_batch_sizes", "max_num_seqs"),  # these too
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "kv_budget", "reuse_kv_size"),  # the plan
    *("enable_graph_mode", "enforce_eager", "graph_mode_by_default"),  # graph mode is on
    *("cache_dir", "use_cache", "must_store", "no_compile"),  # where graphs come from
}


class FoundRecord:
    """A stored record, whose files are read when they are first needed."""

    def __init__(self, found: Stored[DirectRecord], cache: Cache) -> None:
        self.stored, self._found, self._cache = found.record, found, cache

    @functools.cached_property
    def files(self) -> Files:
        if (files := self._cache.load(self._found)) is None:
            raise NotDirectError("its record is damaged")
        return files

    @functools.cached_property
    def recipe(self) -> Recipe:
        with full_start_if("its record cannot be read"):
            return Recipe.decode(self.files[RECIPE])

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return safetensors.torch.load(self.files[TENSORS])


class DirectLookup:
    """It is made before the start uses transformers, to see whether anything has patched that."""

    def __init__(self, setup: Setup, opened: CheckpointFiles | None = None) -> None:
        self.setup, self._cache, self._opened = setup, setup.cache, opened
        self._read = functools.cache(installation.read)
        self._why_never: str | None = None  # this start can neither use nor make a record
        self._why_passed_over: str | None = None
        [self._found] = itertools.tee(self._find(), 1)
        try:
            # An eager start does this too, or its import would count as the program's.
            with full_start_if("the installation cannot be read"):
                self.process = installation.begin_own_use()
        except NotDirectError as error:
            self._why_never = str(error)
        if not (setup.settings.graph_mode and setup.settings.use_cache):
            self._why_never = "graph mode or its cache is off"

    @functools.cached_property
    def files(self) -> CheckpointFiles:
        return self._opened or CheckpointFiles(self.setup.name.folder)

    @functools.cached_property
    def compiler(self) -> Compiler:
        return registry.candidates(self.setup.settings, self.setup.device.torch_device.type)[0]

    def key(self, files: CheckpointFiles) -> GraphKey:
        """The weights' values are among a record's reads, since they are hashed as they load."""
        settings, device = self.setup.settings, self.setup.device.torch_device.type
        given, commit = settings.model_dump(exclude=_SETTINGS_LEFT_OUT), self.setup.name.commit
        return GraphKey(
            {
                **ingredients.toolchain(),  # as in a graph's key
                **(npu.identity() if device == "npu" else {}),
                **({"nz_level": str(from_variable("nz_level"))} if device == "npu" else {}),
                **Modes.current(device).for_key(),
                **self.compiler.identity(),
                **self.process.ingredients,  # packages, variables, and torch's renamed functions
                **{f"file:{name}": value for name, value in files.digests().items()},
                **{name: "auto" if value is None else str(value) for name, value in given.items()},
                # transformers chooses some tokenizers by a name on the hub.
                "model": settings.model if commit else "a folder",
                # The hub's cache may lack a file that this commit has, such as an adapter.
                **({"commit": commit} if commit else {}),
                "device": device,
                "compiler": self.compiler.name,
                "batch_sizes": ",".join(map(str, settings.buckets())),
            }
        )

    def records(self) -> Iterator[FoundRecord]:
        """Yields those that hold, apart from their weights and KV size. Each is read only once."""
        return copy.copy(self._found)

    def first_record(self) -> FoundRecord:
        """Raises with the reason if there is none."""
        if self._why_never:
            raise NotDirectError(self._why_never)
        if self._cache.has_none(DirectRecord):
            raise NotDirectError(_NO_RECORD)
        with full_start_if("the checkpoint cannot be read"):
            self._key = self.key(self.files)
        if record := next(self.records(), None):
            return record
        if self._why_passed_over:
            raise NotDirectError(self._why_passed_over)
        ours, recent = self._key.ingredients, self._cache.recent(DirectRecord, COMPARED_AT_A_MISS)
        others = (differences(record.ingredients, ours) for record in recent)
        nearest = min(filter(None, others), key=len, default=None)
        raise NotDirectError(reason_of(nearest) if nearest else _NO_RECORD)

    def changed_weights(self, record: FoundRecord) -> list[Difference]:
        """Reads whichever tensors have not been loaded."""
        recorded = {name: value for name, value in record.stored.reads.items() if _is_file(name)}
        with full_start_if("the checkpoint cannot be read"):
            return differences(recorded, _weight_reads(self.files))

    def mark_used(self, record: FoundRecord) -> None:
        self._cache.mark_used(record.stored)

    def can_publish(self) -> bool:
        return not self._why_never and self._cache.takes_writes()

    def publish(
        self,
        checkpoint: CheckpointFiles,
        kv_plan: str,
        entries: Sequence[GraphRecord],
        contents: Contents | str,
    ) -> None:
        """In place of its contents, a record may have the reason why it needs a full start."""
        key, of_weights = self.key(checkpoint), _weight_reads(checkpoint)
        checkpoint.require_unchanged()
        files, reads, host_bytes = ({}, {}, 0) if isinstance(contents, str) else contents
        record = DirectRecord(
            # The sources stay out: they are of all modules that this process has imported.
            id=digest_json([key.digest, kv_plan, of_weights]),
            key=key.digest,
            model=self.setup.settings.model,
            uses={"kv_plan": kv_plan},
            ingredients=dict(key.ingredients),
            reads=reads | of_weights if files else {},
            needs={record.id: record.key for record in entries},
            files=blobs_of(files),
            host_bytes=host_bytes,
            why_not=contents if isinstance(contents, str) else None,
        )
        if self._cache.publish(record, files):
            self._cache.push([record])
        self._cache.apply_size_limit()

    def _find(self) -> Iterator[FoundRecord]:
        for found in self._cache.find(DirectRecord, self._key.digest):
            record = found.record
            of_code = {name: value for name, value in record.reads.items() if not _is_file(name)}
            with full_start_if("the installation cannot be read"):
                changed = differences(of_code, {name: self._read(name) for name in of_code})
            if changed:
                self._why_passed_over = self._why_passed_over or reason_of(changed)
            elif record.why_not:
                self._why_passed_over = record.why_not
            else:
                yield FoundRecord(found, self._cache)


def _weight_reads(files: CheckpointFiles) -> dict[str, str]:
    return {f"file:{name}": value for name, value in files.weight_digests().items()}


def _is_file(read: str) -> bool:
    return read.startswith("file:")


@contextlib.contextmanager
def full_start_if(what: str) -> Iterator[None]:
    """Whatever goes wrong here, a full start either gets past it or gives the proper error."""
    try:
        yield
    except NotDirectError:
        raise
    except Exception as error:
        raise NotDirectError(f"{what} ({summary(error)})") from error
