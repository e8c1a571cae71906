"""From prompts to token ids, and from token ids to text."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graph_backend._errors import InputError, summary

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_INNER_BYTE_TOKEN = re.compile(r"<0x[89AB][0-9A-F]>")  # in UTF-8, it starts no character
_SPACE_MARK = "\u2581"  # SentencePiece's
_UNFINISHED = "\ufffd"  # what the bytes of part of a character decode to
_CONTEXT_TOKENS = 16  # a prompt with no whole character in so many is its own context
_CLEANED_UP = 5  # characters: transformers may remove the space before "n't" or "' "
_CHARACTERS_A_TOKEN = 16  # more than most text has


class Context(NamedTuple):
    """The end of a prompt. Decoded without it, a reply may lose the space before its first word."""

    token_ids: Sequence[int]
    text: str


@dataclass
class Text:
    """A model's tokenizer, with the limits that the model puts on a prompt."""

    name: str  # the model's
    tokenizer: Any  # None if it has none
    vocab_size: int
    max_model_len: int

    @property
    def end_tokens(self) -> list[int]:
        token = None if self.tokenizer is None else self.tokenizer.eos_token_id
        return [] if token is None else [token]

    def encode(self, given: Prompt, name: str, *, chat: bool) -> list[int]:
        """Returns the token ids of a prompt. `name` is what an error calls it."""
        templated = self._templated(given, chat=chat)
        prompt = given if templated is None else templated
        if self._is_far_too_long(prompt):
            raise self._too_long(name, f"over {2 * self.max_model_len}")
        tokens = self._token_ids(prompt, add_special_tokens=templated is None)
        if not tokens:
            raise InputError(f"{name} is empty; give it at least one token")
        if len(tokens) >= self.max_model_len:
            raise self._too_long(name, len(tokens))
        return tokens

    def _too_long(self, name: str, tokens: object) -> InputError:
        return InputError(
            f"{name} has {tokens} tokens, and max_model_len is {self.max_model_len} "
            "with the reply; shorten it or raise max_model_len"
        )

    def _templated(self, prompt: Any, *, chat: bool) -> str | None:
        """Returns the text of a conversation, or None if the prompt is not taken as one."""
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
            return None
        messages = list(map(checked_message, prompt))
        if not self._require_tokenizer().chat_template:
            raise InputError(f"{self.name} has no chat template; send raw text instead")
        try:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise InputError(
                f"the chat template of {self.name} refuses the messages ({summary(error)}); "
                "check their roles and order"
            ) from error
        return str(text)

    def _token_ids(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, str):
            return self._checked_ids(prompt)
        try:
            prompt.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt {prompt!a:.60} is not valid text; use UTF-8") from error
        tokenizer = self._require_tokenizer()
        encoded = tokenizer(prompt, add_special_tokens=add_special_tokens, verbose=False)
        return self._checked_ids(encoded["input_ids"])

    def _is_far_too_long(self, prompt: Prompt) -> bool:
        """Tokenizing takes some 200 bytes a character, so a long text is tried by its start."""
        if not isinstance(prompt, str) or self.tokenizer is None:
            return False
        length = _CHARACTERS_A_TOKEN * self.max_model_len
        while length < len(prompt):
            if len(self._token_ids(prompt[:length])) > 2 * self.max_model_len:
                return True
            length *= 2
        return False

    def context(self, prompt: Sequence[int]) -> Context:
        for count in range(1, min(len(prompt), _CONTEXT_TOKENS)):
            text = self._decode(prompt[-count:])
            if text and not text.endswith(_UNFINISHED):
                return Context(prompt[-count:], text)
        return Context(prompt, self._decode(prompt))

    def decode(self, token_ids: Sequence[int], context: Context) -> str:
        """Returns the text that these tokens add to a prompt's."""
        text = self._decode([*context.token_ids, *token_ids])
        if text.startswith(context.text):
            return text[len(context.text) :]
        if context.text.endswith(_UNFINISHED):  # they complete its last character
            return text.removeprefix(context.text.rstrip(_UNFINISHED))
        return self._decode(token_ids)  # a bad byte, or a clean-up, has changed the prompt's text

    def decode_settled(self, token_ids: Sequence[int], context: Context) -> str:
        """Returns the start of the text that no further token can change."""
        if self.tokenizer is None:
            return ""
        end = len(token_ids)
        # A run of byte tokens is decoded as one, and a single bad byte spoils it all.
        while end and self._is_skipped_or(_BYTE_TOKEN, token_ids[end - 1]):
            end -= 1
        text = self.decode(token_ids[:end], context).rstrip(_UNFINISHED)
        return text[:-_CLEANED_UP] if self.tokenizer.clean_up_tokenization_spaces else text

    def from_whole_character(self, token_ids: Sequence[int]) -> list[int]:
        """Drops the leading bytes of a character that was cut, which would spoil their run."""
        return list(
            itertools.dropwhile(lambda id_: self._is_skipped_or(_INNER_BYTE_TOKEN, id_), token_ids)
        )

    def token_text(self, token_id: int) -> str:
        """Keeps the space before a word, which a decoder drops at the start of a text."""
        if self.tokenizer is None:
            return ""
        text, piece = str(self.tokenizer.decode([token_id])), self._piece(token_id)
        marks = len(piece) - len(piece.lstrip(_SPACE_MARK))
        return " " * marks + text.lstrip(" ") if marks and _SPACE_MARK not in text else text

    def _decode(self, token_ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return ""
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=True))

    def _piece(self, token_id: int) -> str:
        """Returns "" for a special token, and for one that the tokenizer lacks."""
        [piece] = self.tokenizer.convert_ids_to_tokens([token_id], skip_special_tokens=True) or [""]
        return str(piece or "")

    def _is_skipped_or(self, pattern: re.Pattern[str], token_id: int) -> bool:
        piece = self._piece(token_id)
        return not piece or bool(pattern.fullmatch(piece))

    def _require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InputError(f"{self.name} has no tokenizer; add its files, or pass token ids")
        return self.tokenizer

    def _checked_ids(self, ids: Any) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        limit = self.vocab_size
        if not isinstance(ids, list | tuple) or not all(
            type(token) is int and 0 <= token < limit for token in ids
        ):
            raise InputError(
                f"{ids!r:.60} is no prompt; pass text, messages, or token ids below {limit}"
            )
        return list(ids)


def checked_message(given: Any) -> dict[str, Any]:
    """Makes its content one text, which is all that a language model's template knows."""
    message = dict(given) if isinstance(given, Mapping) else {}
    content = message.get("content")
    if isinstance(content, list):
        texts: list[Any] = [isinstance(part, Mapping) and part.get("text") for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    elif content is None and message.get("tool_calls"):
        content = ""
    if not (isinstance(message.get("role"), str) and isinstance(content, str)):
        raise InputError(f"{given!r:.60} is no message; give each a role and a content, as text")
    return message | {"content": content}
