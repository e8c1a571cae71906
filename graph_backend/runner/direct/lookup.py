"""The key of a direct start, and finding or storing its record."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping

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
from graph_backend.runner import location
from graph_backend.runner.direct import installation
from graph_backend.runner.direct.files import CheckpointFiles
from graph_backend.runner.start import NotDirectError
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
    """Made before transformers is imported, since only then is it sure that nothing is patched."""

    def __init__(self, settings: Settings, device: Device, store: GraphStore) -> None:
        self.settings, self.device, self.graph_store = settings, device, store
        self.store, self.started = DirectStore(store), time.time()
        self._obstacle: str | None = None
        try:
            if not store.layouts:
                raise NotDirectError("graph mode or its cache is off")
            with unsure("the installation or the checkpoint cannot be read"):
                self._process = installation.describe()
                self.files = self._open_files()
        except NotDirectError as error:
            self._obstacle = str(error)

    def key(self) -> GraphKey:
        settings, device = self.settings, self.device.torch_device.type
        self.compiler = choice.candidates(settings, device)[0]
        given = settings.model_dump(exclude=_SETTINGS_LEFT_OUT)
        return GraphKey(
            {
                **ingredients.toolchain(),  # as in a graph's key
                **(npu.identity() if device == "npu" else {}),
                **({"nz_level": str(from_variable("nz_level"))} if device == "npu" else {}),
                **ingredients.modes(device),
                **self.compiler.identity(),
                **self._process,  # packages, variables, and what has been renamed in torch
                **{f"file:{name}": value for name, value in self.files.digests().items()},
                **{name: "auto" if value is None else str(value) for name, value in given.items()},
                # transformers chooses some tokenizers by a name on the hub.
                "model": "a folder" if os.path.isabs(settings.model) else settings.model,
                "device": device,
                "compiler": self.compiler.name,
                "batch_sizes": ",".join(map(str, settings.buckets())),
            }
        )

    def records(self) -> Iterator[DirectRecord]:
        """Those that hold for this start, one for each KV size. Raises after the last, with why."""
        if self._obstacle:
            raise NotDirectError(self._obstacle)
        if not self.graph_store.remote and self.store.is_empty():
            raise NotDirectError(_NO_RECORD)  # and the weights need not be read for that
        with unsure("the checkpoint cannot be read"):
            key = self.key()
        reason = None
        for record in self.store.find(key.digest):
            if changed := _changed(record.reads):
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

    def reopen_files(self) -> None:
        """After a full start, which may have downloaded more. Raises if any other has changed."""
        before, now = self.files, self._open_files()
        before.require_unchanged()
        if (now.folder, now.stamps) != (before.folder, before.stamps):
            if now.folder != before.folder or os.path.isabs(self.settings.model):
                raise NotDirectError("the checkpoint changed during the start")
            self.files = now

    def _open_files(self) -> CheckpointFiles:
        return CheckpointFiles(location.folder_of(self.settings.model, self.settings.revision))


def _changed(reads: Mapping[str, str]) -> list[Difference]:
    with unsure("the installation cannot be read"):
        return differences(reads, {name: installation.read(name) for name in reads})


@contextlib.contextmanager
def unsure(what: str) -> Iterator[None]:
    """Whatever goes wrong here, a full start either gets past it or gives the proper error."""
    try:
        yield
    except NotDirectError:
        raise
    except Exception as error:
        raise NotDirectError(f"{what} ({summary(error)})") from None
