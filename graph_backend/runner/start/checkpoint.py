"""A model on the hub or in a folder: its configuration, its tokenizer and its weights."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from graph_backend._errors import ModelError, summary
from graph_backend._log import logger
from graph_backend.runner.start.checkpoint_files import (
    ADAPTER_WEIGHTS,
    CheckpointFiles,
    weight_files,
)
from graph_backend.runner.start.location import ADAPTER_CONFIG, MERGE_FIX, ModelName
from graph_backend.runner.start.safetensors_file import ChangedError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_DOWNLOADS = 8  # at a time, as in huggingface_hub


class Checkpoint:
    """Opens what is small at once, so that bad input is refused before any weight is read."""

    def __init__(self, name: ModelName) -> None:
        self.name, folder, commit = str(name), name.folder, name.commit
        self._is_local = is_local = commit is None
        self._location = str(folder) if is_local else self.name  # as transformers knows it
        self._source: dict[str, Any] = {"revision": commit or "main"}
        with self._loading("files", "check the checkpoint's files"):
            self.files = CheckpointFiles(folder)
        fix = "check its config.json"
        with self._loading("configuration", fix):
            self.config = transformers.AutoConfig.from_pretrained(
                self._location, trust_remote_code=False, **self._source
            )
            self.has_adapter = self._has(ADAPTER_CONFIG)
        if self.has_adapter and not transformers.utils.is_peft_available():
            raise ModelError(
                f"{name} has an adapter, which needs peft; install that, or {MERGE_FIX}"
            )
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or getattr(
            self.config, "is_encoder_decoder", False
        ):
            raise ModelError(
                f"{name} is a {self.config.model_type} model, which is no decoder-only language "
                "model; choose one that is"
            )
        if getattr(self.config, "quantization_config", None):
            raise ModelError(f"{name} is quantised, which the runner cannot serve; use vLLM for it")
        self.text_config = self.config.get_text_config(decoder=True)
        self.tokenizer: Any = None
        if not is_local or any((folder / file).exists() for file in _TOKENIZER_FILES):
            with self._loading("tokenizer", "check the tokenizer's files"):
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self._location, trust_remote_code=False, **self._source
                )

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        """transformers gets the tensors from us, since it would leave them mapped from the file."""
        kind, config = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)], self.config
        if kind.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()  # as AutoModelForCausalLM, which needs a name
        with self._loading("weights", "check the checkpoint's files"):
            generation_config = self._generation_config()
            self._complete_files()
            tensors = self._state_dict(self.files.weights)
            self.stored_dtype = _commonest_dtype(tensors.values())
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                generation_config=generation_config,
                dtype=dtype,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            # transformers fills them with random numbers.
            raise ModelError(f"{self.name} lacks weights such as {missing[0]}; download it again")
        if self.has_adapter:
            with self._loading("adapter", MERGE_FIX):
                self._add_adapter(model, dtype)
        self.files.require_unchanged()
        return model.to(device).eval().requires_grad_(False)

    def _has(self, file: str) -> bool:
        """Downloads the file, if the checkpoint is on the hub."""
        options = {"_raise_exceptions_for_missing_entries": False, **self._source}
        return transformers.utils.cached_file(self._location, file, **options) is not None

    def _generation_config(self) -> Any:
        load = transformers.GenerationConfig.from_pretrained
        if self._has("generation_config.json"):
            return load(self._location, **self._source)
        return load(self._location, "config.json", _from_model_config=True, **self._source)

    def _complete_files(self) -> None:
        """Downloads the weights, and makes sure that what has been read so far goes with them."""
        opened = self.files
        _, weights = weight_files(opened.folder, self._has)
        if not weights:
            raise ModelError("it has no model.safetensors or pytorch_model.bin, nor shards of one")
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            for name, is_there in zip(weights, pool.map(self._has, weights), strict=True):
                if not is_there:
                    raise ModelError(f"its shard {name} is missing")
        if self.has_adapter and not any(map(self._has, ADAPTER_WEIGHTS)):
            raise ModelError(f"it has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}")
        files = CheckpointFiles(opened.folder)
        opened.require_unchanged()
        if self._is_local and (added := sorted(files.stamps.keys() - opened.stamps.keys())):
            raise ChangedError(opened.folder / added[0])
        self.files = files

    def _state_dict(self, names: Sequence[str]) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        for name in names:
            if file := self.files.safetensors.get(name):
                tensors |= file.tensors
            else:
                loaded = torch.load(self.files.folder / name, "cpu", weights_only=True, mmap=False)
                tensors |= {key: _Unpickled(tensor) for key, tensor in loaded.items()}
        return tensors

    def _add_adapter(self, model: Any, dtype: torch.dtype) -> None:
        from peft import PeftConfig  # type: ignore[import-not-found]

        report = model.load_adapter(
            peft_config=PeftConfig.from_pretrained(str(self.files.folder)),
            adapter_state_dict=self._state_dict(self.files.adapter),
            dtype=dtype,
        )
        if unfit := sorted({*report.missing_keys, *report.unexpected_keys}):
            raise ModelError(f"it does not fit the model at {unfit[0]}")

    @contextlib.contextmanager
    def _loading(self, what: str, fix: str) -> Iterator[None]:
        try:
            yield
        except ChangedError:
            raise
        except Exception as error:
            logger.debug("loading %s failed", self.name, exc_info=True)
            if hasattr(self, "files"):
                self.files.require_unchanged()  # if not, that is the cause
            cause = summary(error).rstrip(".")
            raise ModelError(f"cannot load the {what} of {self.name} ({cause}); {fix}") from error


def _commonest_dtype(tensors: Iterable[Any]) -> torch.dtype | None:
    """A config.json may state another dtype than the files have, or none."""
    counts = Counter[torch.dtype]()
    for tensor in tensors:
        counts[tensor.dtype] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default=None)


class _Unpickled:
    """Lets go of a tensor when transformers takes it, so that it is not kept beside its cast."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._held, self.dtype, self.shape = [tensor], tensor.dtype, tensor.shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._held.pop()[index]
