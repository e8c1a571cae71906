"""Tokenizes with `tokenizers` alone, where transformers' tokenizer does no more than that.

A record has only the digest of a chat template, since that may hold a private system prompt.
"""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from graph_backend.cache.document import Frozen
from graph_backend.cache.key import digest
from graph_backend.runner.start.checkpoint_files import CheckpointFiles
from graph_backend.runner.start.direct import installation
from graph_backend.runner.start.source import NotDirectError

# A class that has its own version of one of these is unusual.
_METHODS = (
    *("__call__", "_encode_plus", "_convert_encoding", "set_truncation_and_padding"),
    *("_switch_to_input_mode", "decode", "_decode", "convert_ids_to_tokens"),
    "apply_chat_template",
)
_SAMPLES = (
    " Hello , world . It is n't 12345 o'clock !\n\n\tdone  ",
    "naïve 世界 🙂 \u200b\r\n",
)
_TALK = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"})


class TokenizerFacts(Frozen):
    special_ids: list[int]
    split_special_tokens: bool
    clean_up_tokenization_spaces: bool
    chat_template: str | None  # its digest
    special_tokens: dict[str, str | list[str]]  # for the template


class PlainTokenizer:
    """The part of transformers' interface that `Text` uses."""

    def __init__(self, definition: bytes, facts: TokenizerFacts, template: str | None) -> None:
        self._facts, self._backend = facts, tokenizers.Tokenizer.from_buffer(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = facts.split_special_tokens
        self._special_ids = frozenset(facts.special_ids)
        end = facts.special_tokens.get("eos_token")
        self.eos_token_id = self._backend.token_to_id(end) if isinstance(end, str) else None
        self.chat_template = template
        self.clean_up_tokenization_spaces = facts.clean_up_tokenization_spaces

    def __call__(self, text: str, *, add_special_tokens: bool, verbose: bool) -> dict[str, Any]:
        return {"input_ids": self._backend.encode(text, add_special_tokens=add_special_tokens).ids}

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def convert_ids_to_tokens(self, ids: Sequence[int], *, skip_special_tokens: bool) -> list[Any]:
        skipped = self._special_ids if skip_special_tokens else ()
        return [self._backend.id_to_token(each) for each in ids if each not in skipped]

    def apply_chat_template(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool, tokenize: bool
    ) -> str:
        # The first chat prompt imports transformers, which must not count as the program's import.
        is_imported = "transformers.utils.chat_template_utils" in sys.modules
        with contextlib.nullcontext() if is_imported else installation.own_use():
            from transformers.utils.chat_template_utils import render_jinja_template

            [text], _ = render_jinja_template(
                conversations=[messages],
                chat_template=self.chat_template,
                add_generation_prompt=add_generation_prompt,
                **self._facts.special_tokens,
            )
        return str(text)


def load(definition: bytes, facts: TokenizerFacts, files: CheckpointFiles) -> PlainTokenizer:
    wanted = facts.chat_template
    template = wanted and next((each for each in _templates(files) if digest(each) == wanted), None)
    if wanted and not template:
        raise NotDirectError("the chat template changed during the start")
    return PlainTokenizer(definition, facts, template)


def save(tokenizer: Any, files: CheckpointFiles) -> tuple[bytes, TokenizerFacts] | None:
    """Returns what `load` makes an equal tokenizer from, or None if that cannot be shown."""
    from transformers import PreTrainedTokenizerFast as Usual

    kind = type(tokenizer)
    if any(getattr(kind, name, None) is not getattr(Usual, name, None) for name in _METHODS):
        return None
    with contextlib.suppress(Exception):  # such as for a part that is written in Python
        definition = tokenizer.backend_tokenizer.to_str().encode()
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        facts = TokenizerFacts(
            special_ids=tokenizer.all_special_ids,
            split_special_tokens=tokenizer.split_special_tokens,
            clean_up_tokenization_spaces=bool(tokenizer.clean_up_tokenization_spaces),
            chat_template=template and digest(template),
            special_tokens=tokenizer.special_tokens_map,
        )
        plain, specials = load(definition, facts, files), " a".join(tokenizer.all_special_tokens)
        if _behaviour(plain, specials) == _behaviour(tokenizer, specials) and _keeps_spaces(plain):
            return definition, facts
    return None


def _templates(files: CheckpointFiles) -> Iterator[str]:
    """Yields each text that transformers may have taken as the chat template."""
    for name in files.stamps:
        path = files.folder / name
        if name.endswith(".jinja"):
            yield path.read_text(encoding="utf-8")
        elif name in ("tokenizer_config.json", "chat_template.json"):
            stated = json.loads(path.read_bytes()).get("chat_template") or []
            if isinstance(stated, list):
                yield from (each["template"] for each in stated)
            else:
                yield from stated.values() if isinstance(stated, dict) else [stated]


def _behaviour(tokenizer: Any, specials: str) -> list[Any]:
    seen: list[Any] = [tokenizer.eos_token_id]
    for text in (*_SAMPLES, specials):
        for flag in (False, True):
            ids = tokenizer(text, add_special_tokens=flag, verbose=False)["input_ids"]
            tokens = tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=flag)
            seen += [ids, tokens, tokenizer.decode(ids, skip_special_tokens=flag)]
    if tokenizer.chat_template:
        talk = [*_TALK, _TALK[0]]
        seen.append(tokenizer.apply_chat_template(talk, add_generation_prompt=True, tokenize=False))
    return seen


def _keeps_spaces(plain: PlainTokenizer) -> bool:
    """transformers ignores the wish to clean them up for some kinds. The sample must show that."""
    ids = plain(_SAMPLES[0], add_special_tokens=False, verbose=False)["input_ids"]
    return not plain.clean_up_tokenization_spaces or " ." in plain.decode(ids)
