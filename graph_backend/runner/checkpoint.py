"""A model on the hub or in a folder: its configuration, its tokenizer and its weights."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from graph_backend._errors import InputError, ModelError, summary
from graph_backend._log import logger

Prompt = str | Sequence[int]
_CHARACTERS_A_TOKEN = 16  # more than most text has
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    """Opens what is small at once, so that bad input is refused before any weight is read."""

    def __init__(self, name: str) -> None:
        folder = Path(os.path.expanduser(name))
        is_local = os.path.isdir(folder)
        self.name = os.path.abspath(folder) if is_local else name
        if (is_local and not (folder / "config.json").exists()) or os.path.isfile(folder):
            raise ModelError(f"{name} is no folder with a config.json; give a checkpoint's folder")
        if not is_local and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise ModelError(f"there is no folder {name}; give a checkpoint's folder or hub name")
        fix = "check its config.json" if is_local else "it is no folder here, so check its hub name"
        with self._loading("configuration", fix):
            self.config = transformers.AutoConfig.from_pretrained(
                self.name, trust_remote_code=False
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
                    self.name, trust_remote_code=False
                )

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        with self._loading("weights", "check the checkpoint's files"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            # transformers fills them with random numbers.
            raise ModelError(f"{self.name} lacks weights such as {missing[0]}; download it again")
        return model.to(device).eval().requires_grad_(False)

    def encode(self, prompt: Prompt, *, chat: bool) -> list[int]:
        if not isinstance(prompt, str):
            return self._checked_ids(prompt)
        if self.tokenizer is None:
            raise InputError(f"{self.name} has no tokenizer; add its files, or pass token ids")
        try:
            prompt.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt {prompt!a:.60} is not valid text; use UTF-8") from error
        if chat:
            if not self.tokenizer.chat_template:
                raise InputError(f"{self.name} has no chat template; send raw text instead")
            prompt = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        encoded = self.tokenizer(prompt, add_special_tokens=not chat, verbose=False)
        return self._checked_ids(encoded["input_ids"])

    def is_far_over(self, prompt: Prompt, max_tokens: int) -> bool:
        """Tokenizing takes some 200 bytes a character, so a long text is tried by its start."""
        if not isinstance(prompt, str) or self.tokenizer is None:
            return False
        length = _CHARACTERS_A_TOKEN * max_tokens
        while length < len(prompt):
            if len(self.encode(prompt[:length], chat=False)) > 2 * max_tokens:
                return True
            length *= 2
        return False

    def decode(self, token_ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return ""
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=True))

    def _checked_ids(self, ids: Any) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        limit = self.text_config.vocab_size
        if not isinstance(ids, list | tuple) or not all(
            type(token) is int and 0 <= token < limit for token in ids
        ):
            raise InputError(f"{ids!r:.60} is no prompt; pass text, or token ids below {limit}")
        return list(ids)

    @contextlib.contextmanager
    def _loading(self, what: str, fix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.debug("loading %s failed", self.name, exc_info=True)
            cause = summary(error).rstrip(".")
            raise ModelError(f"cannot load the {what} of {self.name} ({cause}); {fix}") from error
