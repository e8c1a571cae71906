"""One prompt's reply as it grows: its tokens, why it ends, and the text that is certain so far."""

from collections.abc import Collection, Iterator, Sequence

from graph_backend._errors import InputError, ModelError
from graph_backend.runner.request import Completion, FinishReason, Logprob
from graph_backend.runner.sampling import Choice, Sampler
from graph_backend.runner.text import Text

_SPARE_TOKENS = 16  # a stop string has at most a token a byte, and special ones may lie between


class Reply:
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        text: Text,
        end_tokens: Collection[int],
        max_model_len: int,
    ) -> None:
        self.sampler, sampling = sampler, sampler.sampling
        if sampling.stop and text.tokenizer is None:
            raise InputError(f"{text.name} has no tokenizer; use stop_token_ids, not stop")
        self.prompt, self.max_tokens = prompt, min(sampling.max_tokens, max_model_len - len(prompt))
        self.tokens: list[int] = []
        self.is_done = False
        self._sampling, self._text = sampling, text
        self._stop_tokens = sampling.stop_token_ids.union(() if sampling.ignore_eos else end_tokens)
        self._logprobs: list[dict[int, Logprob]] = []
        self._finish_reason: FinishReason | None = None
        self._error: ModelError | None = None

    def advance(self, choice: Choice | None) -> None:
        if choice is None:  # the error is kept for its owner, who may not be running this step
            self._error = ModelError("the model's logits overflowed; use a wider dtype")
            self.is_done = True
            return
        (token, found), text = choice, self._text.token_text
        if found is not None:
            self._logprobs.append({each: Logprob(*found[each], text(each)) for each in found})
        self.tokens.append(token)
        if token in self._stop_tokens or self._has_stop_string():
            self._finish_reason = "stop"
        elif len(self.tokens) == self.max_tokens:
            self._finish_reason = "length"
        self.is_done = self._finish_reason is not None

    def completion(self) -> Completion:
        """Once it is done."""
        if self._error:
            raise self._error
        shown = self.tokens[:-1] if self.tokens[-1] in self._stop_tokens else self.tokens
        text = self._text.decode(shown)
        return self._part(text[: self._stop_index(text)], slice(None), self._finish_reason)

    def parts(self, steps: Iterator[None]) -> Iterator[Completion]:
        """`steps` advances this reply until it is done, and so may other threads meanwhile."""
        sent_tokens = sent_text = 0
        for _ in steps:
            tokens = list(self.tokens)
            is_last = bool(tokens) and tokens[-1] in self._stop_tokens
            if len(tokens) > sent_tokens and not (is_last or self.is_done):
                text = self._certain_text(tokens)[sent_text:]
                yield self._part(text, slice(sent_tokens, len(tokens)), None)
                sent_tokens, sent_text = len(tokens), sent_text + len(text)
        rest = self.completion().text[sent_text:]
        yield self._part(rest, slice(sent_tokens, None), self._finish_reason)

    def _part(self, text: str, tokens: slice, reason: FinishReason | None) -> Completion:
        logprobs = None if self._sampling.logprobs is None else self._logprobs[tokens]
        return Completion(text, self.tokens[tokens], reason, len(self.prompt), logprobs)

    def _certain_text(self, tokens: Sequence[int]) -> str:
        """Without an end that may yet become a stop string."""
        text = self._text.decode_settled(tokens)
        text = text[: self._stop_index(text)]
        starts = (stop[:length] for stop in self._sampling.stop for length in range(1, len(stop)))
        held = max((len(start) for start in starts if text.endswith(start)), default=0)
        return text[: len(text) - held]

    def _has_stop_string(self) -> bool:
        if not self._sampling.stop:
            return False
        # The end alone is tried first, or a step's cost would grow with the reply.
        reach = max(4 * len(stop) for stop in self._sampling.stop) + _SPARE_TOKENS
        texts = map(self._text.decode, (self.tokens[-reach:], self.tokens))
        return all(self._stop_index(text) is not None for text in texts)

    def _stop_index(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._sampling.stop if stop in text), default=None)
