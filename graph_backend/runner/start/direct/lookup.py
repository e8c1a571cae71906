"""The key of a direct start, and finding or storing its record."""

import contextlib
import functools
from collections.abc import Iterator

from graph_backend._errors import summary
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.direct_store import DirectStore
from graph_backend.cache.explain import Difference, differences, reason_of
from graph_backend.cache.key import GraphKey
from graph_backend.cache.store import GraphStore
from graph_backend.compilers import choice
from graph_backend.devices import npu
from graph_backend.devices.base import Device
from graph_backend.graphs.key import ingredients
from graph_backend.runner.start import location
from graph_backend.runner.start.base import NotDirectError
from graph_backend.runner.start.checkpoint_files import CheckpointFiles
from graph_backend.runner.start.direct import installation
from graph_backend.settings import Settings, from_variable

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


class DirectLookup:
    """It is made before the start uses transformers, to see whether anything has patched that."""

    def __init__(self, settings: Settings, device: Device, store: GraphStore) -> None:
        self.settings, self.device, self.graph_store = settings, device, store
        self.store, self.name = DirectStore(store), location.name_in(settings)
        self._read = functools.cache(installation.read)
        self._obstacle: str | None = None
        try:
            # An eager start does this too, or its import would count as the program's.
            with unsure("the installation cannot be read"):
                self.process = installation.begin_own_use()
        except NotDirectError as error:
            self._obstacle = str(error)
        if not store.layouts:
            self._obstacle = "graph mode or its cache is off"

    @functools.cached_property
    def files(self) -> CheckpointFiles:
        return CheckpointFiles(self.name.folder())

    def key(self, files: CheckpointFiles) -> GraphKey:
        """The weights' values are among a record's reads, since they are hashed as they load."""
        settings, device = self.settings, self.device.torch_device.type
        self.compiler = choice.candidates(settings, device)[0]
        given, commit = settings.model_dump(exclude=_SETTINGS_LEFT_OUT), self.name.commit()
        return GraphKey(
            {
                **ingredients.toolchain(),  # as in a graph's key
                **(npu.identity() if device == "npu" else {}),
                **({"nz_level": str(from_variable("nz_level"))} if device == "npu" else {}),
                **ingredients.modes(device),
                **self.compiler.identity(),
                **self.process.ingredients,  # packages, variables, and torch's renamed functions
                **{f"file:{name}": value for name, value in files.digests().items()},
                **{name: "auto" if value is None else str(value) for name, value in given.items()},
                # transformers chooses some tokenizers by a name on the hub.
                "model": str(self.name) if commit else "a folder",
                # The hub's cache may lack a file that this commit has, such as an adapter.
                **({"commit": commit} if commit else {}),
                "device": device,
                "compiler": self.compiler.name,
                "batch_sizes": ",".join(map(str, settings.buckets())),
            }
        )

    def records(self) -> Iterator[DirectRecord]:
        """Those that hold, but for their weights and KV size. Raises after the last, with why."""
        if self._obstacle:
            raise NotDirectError(self._obstacle)
        if not self.graph_store.remote and self.store.is_empty():
            raise NotDirectError(_NO_RECORD)
        with unsure("the checkpoint cannot be read"):
            key = self.key(self.files)
        reason = None
        for record in self.store.find(key.digest):
            if changed := self._changed_code(record):
                reason = reason or reason_of(changed)
            elif record.obstacle:
                reason = record.obstacle
            else:
                yield record
        others = (
            differences(record.ingredients, key.ingredients) for record in self.store.recent()
        )
        nearest = min(filter(None, others), key=len, default=None)
        raise NotDirectError(reason or (reason_of(nearest) if nearest else _NO_RECORD))

    def can_record(self) -> bool:
        return not self._obstacle and self.store.can_publish()

    def changed_weights(self, record: DirectRecord) -> list[Difference]:
        """Reads whichever tensors have not been loaded."""
        recorded = {name: value for name, value in record.reads.items() if _is_file(name)}
        with unsure("the checkpoint cannot be read"):
            return differences(recorded, weight_reads(self.files))

    def _changed_code(self, record: DirectRecord) -> list[Difference]:
        recorded = {name: value for name, value in record.reads.items() if not _is_file(name)}
        with unsure("the installation cannot be read"):
            return differences(recorded, {name: self._read(name) for name in recorded})


def weight_reads(files: CheckpointFiles) -> dict[str, str]:
    return {f"file:{name}": value for name, value in files.weight_digests().items()}


def _is_file(read: str) -> bool:
    return read.startswith("file:")


@contextlib.contextmanager
def unsure(what: str) -> Iterator[None]:
    """Whatever goes wrong here, a full start either gets past it or gives the proper error."""
    try:
        yield
    except NotDirectError:
        raise
    except Exception as error:
        raise NotDirectError(f"{what} ({summary(error)})") from error
