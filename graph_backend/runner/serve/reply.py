"""One prompt's reply as it grows: its tokens, why it ends, and the text that is certain so far."""

from collections.abc import Collection, Generator, Iterator, Sequence
from typing import NamedTuple

from graph_backend._errors import InputError, ModelError
from graph_backend.runner.serve.request import Completion, FinishReason, Logprob
from graph_backend.runner.serve.sampling import Choice, Logprobs, Sampler
from graph_backend.runner.serve.text import Text

_SPARE_TOKENS = 16  # a stop string has at most a token a byte, and special ones may lie between


class Output(NamedTuple):
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


_OVERFLOWED = Output(-1, None, "stop")  # its owner raises, since another may be running the step


class Reply:
    """Steps change it only by appending to `outputs`, so it is never seen half changed."""

    def __init__(
        self, prompt: Sequence[int], sampler: Sampler, text: Text, end_tokens: Collection[int]
    ) -> None:
        self.sampler, sampling = sampler, sampler.sampling
        if sampling.stop and text.tokenizer is None:
            raise InputError(f"{text.name} has no tokenizer; use stop_token_ids, not stop")
        self.prompt = prompt
        self.max_tokens = min(sampling.max_tokens, text.max_model_len - len(prompt))
        self.outputs: list[Output] = []
        self._sampling, self._text, self._context = sampling, text, text.context(prompt)
        ends = () if sampling.ignore_eos else (*end_tokens, *text.end_tokens)
        self._stop_tokens = sampling.stop_token_ids.union(ends)

    @property
    def is_done(self) -> bool:
        return bool(self.outputs) and self.outputs[-1].finish_reason is not None

    def next_output(self, choice: Choice | None) -> Output:
        if choice is None:
            return _OVERFLOWED
        if choice.token in self._stop_tokens or self._completes_stop_string(choice.token):
            return Output(*choice, "stop")
        return Output(*choice, "length" if len(self.outputs) + 1 == self.max_tokens else None)

    def completion(self) -> Completion:
        """Returns the whole reply, once it is done."""
        return self._part(self._final_text(), self.outputs)

    def parts(self, steps: Iterator[None]) -> Generator[Completion, None, None]:
        """`steps` advances this reply until it is done, and so may other threads meanwhile."""
        sent_tokens = sent_text = 0
        for _ in steps:
            outputs = list(self.outputs)
            if len(outputs) > sent_tokens and outputs[-1].finish_reason is None:
                text = self._certain_text(_tokens(outputs))[sent_text:]
                yield self._part(text, outputs[sent_tokens:])
                sent_tokens, sent_text = len(outputs), sent_text + len(text)
        yield self._part(self._final_text()[sent_text:], self.outputs[sent_tokens:])

    def _part(self, text: str, outputs: Sequence[Output]) -> Completion:
        logprobs = None if self._sampling.logprobs is None else list(map(self._logprobs, outputs))
        reason = outputs[-1].finish_reason
        return Completion(text, _tokens(outputs), reason, len(self.prompt), logprobs)

    def _logprobs(self, output: Output) -> dict[int, Logprob]:
        found = output.logprobs or {}
        return {token: Logprob(*found[token], self._text.token_text(token)) for token in found}

    def _final_text(self) -> str:
        if self.outputs[-1] is _OVERFLOWED:
            raise ModelError("the model's logits overflowed; use a wider dtype")
        tokens = _tokens(self.outputs)
        shown = tokens[:-1] if tokens[-1] in self._stop_tokens else tokens
        text = self._text.decode(shown, self._context)
        return text[: self._stop_index(text)]

    def _certain_text(self, tokens: Sequence[int]) -> str:
        """Leaves out an end that may yet become a stop string."""
        text = self._text.decode_settled(tokens, self._context)
        text = text[: self._stop_index(text)]
        starts = (stop[:length] for stop in self._sampling.stop for length in range(1, len(stop)))
        held = max((len(start) for start in starts if text.endswith(start)), default=0)
        return text[: len(text) - held]

    def _completes_stop_string(self, token: int) -> bool:
        if not self._sampling.stop:
            return False
        # The end alone is tried first, or a step's cost would grow with the reply.
        reach = max(4 * len(stop) for stop in self._sampling.stop) + _SPARE_TOKENS
        end = [*_tokens(self.outputs[-reach:]), token]
        if len(self.outputs) > reach:
            end = self._text.from_whole_character(end)
        return self._has_stop_string(end) and self._has_stop_string([*_tokens(self.outputs), token])

    def _has_stop_string(self, tokens: Sequence[int]) -> bool:
        return self._stop_index(self._text.decode(tokens, self._context)) is not None

    def _stop_index(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._sampling.stop if stop in text), default=None)


def _tokens(outputs: Sequence[Output]) -> list[int]:
    return [output.token for output in outputs]
