"""The command `generate`."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graph_backend._errors import InputError, SettingError
from graph_backend.cli import output, serving
from graph_backend.cli.options import CacheDir, Json, text, with_model_options
from graph_backend.cli.prompts import GivenPrompt, read_prompts
from graph_backend.runner.serve.request import Completion, Sampling
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start.start import FirstUse
from graph_backend.settings import load, parse_options

if TYPE_CHECKING:
    from graph_backend.runner.engine import Engine


@with_model_options
def generate(
    given: dict[str, Any],
    prompt: Annotated[list[str] | None, text("--prompt", "TEXT", "A prompt. Repeats.")] = None,
    prompts_file: Annotated[
        str | None,
        text("--prompts-file", "FILE", "One prompt a line; in a .jsonl file, one JSON object."),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template.")] = False,
    system: Annotated[
        str | None, text("--system", "TEXT", "A system message. Implies --chat.")
    ] = None,
    max_tokens: Annotated[
        str, text("--max-tokens", "N", "New tokens, at most. Or N,N,... for each prompt.")
    ] = "16",
    temperature: Annotated[str, text("--temperature", "T", "0 is greedy.")] = "0",
    top_p: Annotated[str, text("--top-p", "P", "Sample from this much probability.")] = "1",
    top_k: Annotated[str, text("--top-k", "K", "Sample from so many tokens. 0 is all.")] = "0",
    repetition_penalty: Annotated[
        str, text("--repetition-penalty", "R", "Over 1, tokens that have occurred are less likely.")
    ] = "1",
    seed: Annotated[
        str | None, text("--seed", "N", "Makes sampling repeatable. Or N,N,... for each prompt.")
    ] = None,
    stop: Annotated[list[str] | None, text("--stop", "TEXT", "Ends a reply. Repeats.")] = None,
    logprobs: Annotated[
        str | None, text("--logprobs", "N", "Give the N likeliest tokens at each place.")
    ] = None,
    enforce_eager: Annotated[bool, typer.Option("--enforce-eager", help="Use no graphs.")] = False,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Fail on a miss.")] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Serve prompts in graph mode, building what is missing."""
    switches = {"enforce_eager": enforce_eager or None, "no_compile": no_compile or None}
    settings = load(parse_options(given | switches | {"cache_dir": cache_dir}))
    asked = [*map(GivenPrompt, prompt or ()), *(read_prompts(prompts_file) if prompts_file else ())]
    if not asked:
        raise SettingError("no prompt was given; pass --prompt, or a --prompts-file with some")
    samplings = Sampling.for_prompts(
        len(asked),
        _one_or_many(max_tokens),
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=_one_or_many(seed),
        stop=stop,
        logprobs=logprobs,
    )
    prompts: list[list[int]] = []

    def encode(tokenizer: Text) -> None:
        prompts[:] = (
            _encode(tokenizer, each, at, system, chat) for at, each in enumerate(asked, 1)
        )

    completions: list[Completion] = []

    def serve(engine: "Engine") -> None:
        reply = engine.generate if json else functools.partial(_print_replies, engine, asked)
        completions.extend(reply(prompts, samplings))

    engine = serving.start_engine(settings, encode=encode, first=FirstUse(len(asked), serve))
    report = serving.report_of(engine) | serving.start_report(engine)
    output.tell(serving.summary_of(report))
    if json:
        pairs = zip(asked, completions, strict=True)
        outputs = [{"id": each.id} | dataclasses.asdict(completion) for each, completion in pairs]
        counts = {"steps": engine.serving.step_counts, "prefills": engine.serving.prefill_counts}
        output.as_json(report | {"outputs": outputs} | counts)
    _tell_cut_short(completions, samplings)


def _print_replies(
    engine: "Engine",
    asked: Sequence[GivenPrompt],
    prompts: Sequence[Sequence[int]],
    samplings: Sequence[Sampling],
) -> list[Completion]:
    is_labelled = len(asked) > 1 or asked[0].id is not None
    if not is_labelled and samplings[0].logprobs is None and sys.stdout.isatty():
        tokens = []
        for part in engine.stream(prompts[0], samplings[0]):
            output.say(part.text, end="")
            tokens += part.token_ids
        output.say()
        return [dataclasses.replace(part, token_ids=tokens)]
    completions = engine.generate(prompts, samplings)
    for number, (each, completion) in enumerate(zip(asked, completions, strict=True), 1):
        label = str(number if each.id is None else each.id).replace("\n", "\\n")
        output.say(f"[{label}] {completion.text}" if is_labelled else completion.text)
        _show_logprobs(completion)
    sys.stdout.flush()  # other graphs may be built before the process ends
    return completions


def _encode(
    tokenizer: Text, given: GivenPrompt, number: int, system: str | None, chat: bool
) -> list[int]:
    name = "the prompt" if given.place else f"prompt {number}"
    try:
        return tokenizer.encode(given.with_system(system), name, chat=chat)
    except InputError as error:
        if given.place:
            raise InputError(f"{given.place}: {error}") from error
        raise


def _tell_cut_short(completions: Sequence[Completion], samplings: Sequence[Sampling]) -> None:
    limits = [
        "--max-tokens" if len(completion.token_ids) == sampling.max_tokens else "--max-model-len"
        for completion, sampling in zip(completions, samplings, strict=True)
        if completion.finish_reason == "length"
    ]
    replies = output.counted(len(completions), "reply", "replies")
    for limit in dict.fromkeys(limits):
        output.tell(f"{limit} cut {limits.count(limit)} of {replies} short.")


def _one_or_many(value: str | None) -> str | list[str] | None:
    return value.split(",") if value and "," in value else value


def _show_logprobs(completion: Completion) -> None:
    """Prints a line for each token, with itself first and then the likeliest."""
    for place in completion.logprobs or ():
        shown = (f"{each.decoded_token!r} {each.logprob:.3f}" for each in place.values())
        output.say("  " + "  ".join(shown))
