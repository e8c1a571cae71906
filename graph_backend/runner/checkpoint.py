"""A model on the hub or in a folder: its configuration, its tokenizer and its weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from graph_backend._errors import ModelError, summary
from graph_backend._log import logger

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    """Opens what is small at once, so that bad input is refused before any weight is read.

    `name` is from `location.full_name`.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, folder = name, Path(name)
        is_local = folder.is_absolute()
        self._source = {"revision": revision or "main", "trust_remote_code": False}
        fix = "check its config.json" if is_local else "it is no folder here, so check its hub name"
        fix += " and revision" if revision else ""
        with self._loading("configuration", fix):
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self._source)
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
                    self.name, **self._source
                )

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        with self._loading("weights", "check the checkpoint's files"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, output_loading_info=True, **self._source
            )
        if missing := sorted(report["missing_keys"]):
            # transformers fills them with random numbers.
            raise ModelError(f"{self.name} lacks weights such as {missing[0]}; download it again")
        return model.to(device).eval().requires_grad_(False)

    @contextlib.contextmanager
    def _loading(self, what: str, fix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.debug("loading %s failed", self.name, exc_info=True)
            cause = summary(error).rstrip(".")
            raise ModelError(f"cannot load the {what} of {self.name} ({cause}); {fix}") from error
