"""The command `generate`."""

import dataclasses
import sys
from typing import Annotated, Any

import typer

from graph_backend._errors import SettingError
from graph_backend.cli import output, serving
from graph_backend.cli.options import CacheDir, Json, text, with_model_options
from graph_backend.runner.request import Completion, Sampling
from graph_backend.settings import load, parse_options, text_file

MAX_PROMPTS_BYTES = 64 * 2**20


@with_model_options
def generate(
    given: dict[str, Any],
    prompt: Annotated[list[str] | None, text("--prompt", "TEXT", "A prompt. Repeats.")] = None,
    prompts_file: Annotated[
        str | None, text("--prompts-file", "FILE", "One prompt a line.")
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
    texts = [*(prompt or ()), *(_read_prompts(prompts_file) if prompts_file else ())]
    if not texts:
        raise SettingError("no prompt was given; pass --prompt, or a --prompts-file with some")
    samplings = Sampling.for_prompts(
        len(texts),
        _one_or_many(max_tokens),
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=_one_or_many(seed),
        stop=stop,
        logprobs=logprobs,
    )
    engine = serving.open_engine(settings)
    prompts = engine.encode([_with_system(system, each) for each in texts], chat=chat)
    engine.load()
    with serving.progress_bar(engine) as advance:
        engine.prepare(advance)
    report = serving.report_of(engine) | serving.start_report(engine)
    output.tell(serving.summary_of(report))
    if json:
        outputs = list(map(dataclasses.asdict, engine.generate(prompts, samplings)))
        counts = {"steps": engine.serving.step_counts, "prefills": engine.serving.prefill_counts}
        output.as_json(report | {"outputs": outputs} | counts)
    elif len(prompts) == 1 and logprobs is None and sys.stdout.isatty():
        for part in engine.stream(prompts[0], samplings[0]):
            output.say(part.text, end="")
        output.say()
    else:
        for number, completion in enumerate(engine.generate(prompts, samplings), 1):
            output.say(f"[{number}] {completion.text}" if len(prompts) > 1 else completion.text)
            _show_logprobs(completion)


def _with_system(system: str | None, prompt: str) -> str | list[dict[str, str]]:
    if system is None:
        return prompt
    return [{"role": "system", "content": system}, {"role": "user", "content": prompt}]


def _one_or_many(value: str | None) -> str | list[str] | None:
    return value.split(",") if value and "," in value else value


def _show_logprobs(completion: Completion) -> None:
    """A line for each token: itself first, then the likeliest."""
    for place in completion.logprobs or ():
        shown = (f"{each.decoded_token!r} {each.logprob:.3f}" for each in place.values())
        output.say("  " + "  ".join(shown))


def _read_prompts(path: str) -> list[str]:
    lines = text_file.read("the prompts file", path, MAX_PROMPTS_BYTES).split("\n")
    return [line.lstrip("\ufeff") for line in lines if line.strip("\ufeff").strip()]
