"""The commands that load a model: `warm`, `explain` and `generate`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress

from graph_backend import _versions
from graph_backend._errors import GraphError, ModelError, SettingError, summary
from graph_backend.cache.explain import batch_sizes_text, candidates
from graph_backend.cache.layout import Layout
from graph_backend.cli import output
from graph_backend.cli.options import CacheDir, Json, text, with_model_options
from graph_backend.runner.request import Sampling
from graph_backend.settings import Settings, load, parse_options, text_file
from graph_backend.settings import parsing as parse

if TYPE_CHECKING:
    from graph_backend.graphs.loading import Progress
    from graph_backend.runner.engine import Engine

MAX_PROMPTS_BYTES = 64 * 2**20
EngineName = Annotated[
    str,
    text("--engine", "NAME", "Whose graphs: runner or vllm. Arguments of `vllm serve` follow --."),
]
VllmArguments = Annotated[
    list[str] | None, typer.Argument(metavar="-- VLLM_ARGUMENTS", hidden=True)
]


@with_model_options
def warm(
    given: dict[str, Any],
    check: Annotated[
        bool, typer.Option("--check", help="Build nothing; exit 1 if any graph would miss.")
    ] = False,
    engine: EngineName = "runner",
    vllm_arguments: VllmArguments = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Build every graph that serving will load."""
    report = _start(given | {"cache_dir": cache_dir}, engine, vllm_arguments, look_only=check)
    if json:
        output.as_json(report)
    else:
        rows: list[tuple[Any, ...]] = [
            (g["batch_size"], g["status"], (g["id"] or "-")[:12]) for g in report["graphs"]
        ]
        if rows:
            output.table(("Batch size", "Status", "Entry"), rows)
        if folders := report.get("folders"):
            rows = [(f["rank"], f["kind"], f["status"], f["files"], f["id"][:12]) for f in folders]
            output.table(("Rank", "Folder", "Status", "Files", "Entry"), rows)
        output.say(_summary(report))
        for where, miss in _distinct_misses(report):
            output.tell(f"miss at {where}: {miss['summary']}")
    if report["misses"]:
        raise typer.Exit(1)


@with_model_options
def explain(
    given: dict[str, Any],
    engine: EngineName = "runner",
    vllm_arguments: VllmArguments = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also list what follows from a changed setting.")
    ] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Say why graphs are not in the cache."""
    report = _start(given | {"cache_dir": cache_dir}, engine, vllm_arguments, look_only=True)
    if json:
        output.as_json(report)
        return
    for where, miss in _distinct_misses(report):
        shown = [each for each in miss["differences"] if verbose or not each["follows"]]
        against = f"differs from entry {miss['nearest'][:12]}" if shown else miss["summary"]
        output.say(f"{where.capitalize()}: {against}")
        for difference in shown:
            output.say(f"  {difference['text']}")
        if hidden := len(miss["differences"]) - len(shown):
            output.say(f"  and {hidden} more as a result, which --verbose lists")
    output.say(_summary(report))


@with_model_options
def generate(
    given: dict[str, Any],
    prompt: Annotated[list[str] | None, text("--prompt", "TEXT", "A prompt. Repeats.")] = None,
    prompts_file: Annotated[
        str | None, text("--prompts-file", "FILE", "One prompt a line.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template.")] = False,
    max_tokens: Annotated[str, text("--max-tokens", "N", "New tokens, at most.")] = "16",
    temperature: Annotated[str, text("--temperature", "T", "0 is greedy.")] = "0",
    top_p: Annotated[str, text("--top-p", "P", "Sample from this much probability.")] = "1",
    seed: Annotated[str | None, text("--seed", "N", "Makes sampling repeatable.")] = None,
    enforce_eager: Annotated[bool, typer.Option("--enforce-eager", help="Use no graphs.")] = False,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Fail on a miss.")] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Serve prompts in graph mode, building what is missing."""
    switches = {"enforce_eager": enforce_eager or None, "no_compile": no_compile or None}
    given = given | switches | {"cache_dir": cache_dir}
    settings = load(parse_options(given))
    sampling = Sampling.create(max_tokens, temperature, top_p, seed)
    prompts = [*(prompt or ()), *(_read_prompts(prompts_file) if prompts_file else ())]
    if not prompts:
        raise SettingError("no prompt was given; pass --prompt, or a --prompts-file with some")
    engine = open_engine(settings)
    encoded = engine.encode(prompts, chat=chat)
    engine.load()
    with _progress(engine) as advance:
        engine.prepare(advance)
    output.tell(_summary(_report(engine)))
    completions = engine.generate(encoded, sampling)
    if json:
        outputs = [dataclasses.asdict(completion) for completion in completions]
        output.as_json(_report(engine) | {"outputs": outputs, "steps": engine.step_counts})
        return
    for number, completion in enumerate(completions, 1):
        output.say(f"[{number}] {completion.text}" if len(completions) > 1 else completion.text)


def _start(
    given: dict[str, Any], name: str, vllm_arguments: list[str] | None, *, look_only: bool
) -> dict[str, Any]:
    if parse.choice("--engine", name, ("runner", "vllm")) == "vllm":
        from graph_backend.vllm_plugin import warming

        values = parse_options(given)
        import_torch()
        return warming.start(values, vllm_arguments or (), look_only=look_only)
    if vllm_arguments:
        raise SettingError(f"{vllm_arguments[0]!r} is no option of ours; it needs --engine vllm")
    settings = load(parse_options(given) | {"no_compile": False, "must_store": not look_only})
    if not (settings.graph_mode and settings.use_cache):
        raise SettingError("these settings turn graph mode or its cache off; remove that setting")
    engine = open_engine(settings)
    engine.load(writable=not look_only)
    if look_only:
        misses = engine.check()
        return _report(engine) | {"misses": misses}
    with _progress(engine) as advance:
        engine.prepare(advance)
    return _report(engine) | {"misses": []}


def import_torch() -> None:
    try:
        import torch  # noqa: F401
    except Exception as error:
        fix = _versions.NO_CANN_FIX if _versions.installed("torch-npu") else "reinstall it"
        cause = summary(error.__cause__ or error)
        raise GraphError(f"torch cannot be imported ({cause}); {fix}") from error


def open_engine(settings: Settings) -> "Engine":
    import_torch()
    import transformers

    from graph_backend.runner.engine import Engine

    if not output.errors.is_terminal:
        transformers.logging.disable_progress_bar()
    try:
        return Engine(settings)
    except ModelError:
        _refuse_entry_name(settings)
        raise


def _refuse_entry_name(settings: Settings) -> None:
    """`list` shows the names of models that were never loaded from a checkpoint, too."""
    for manifest in candidates([Layout(settings.cache_dir)]):
        if (manifest.model, manifest.kind, manifest.kv_plan) == (settings.model, "graph", None):
            raise ModelError(
                f"{settings.model} is not a checkpoint, but the name of entries from capture or "
                "torch.compile; to see why those miss, run their program with "
                "VLLM_ASCEND_TRACE_RECOMPILES=1"
            )


def _distinct_misses(report: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """One miss for each rank and reason, with the batch sizes that it stands for."""
    groups: dict[Any, list[dict[str, Any]]] = {}
    for miss in report["misses"]:
        groups.setdefault((miss.get("rank"), miss.get("kind"), miss["reason"]), []).append(miss)
    for (rank, kind, _), misses in groups.items():
        sizes = [miss["batch_size"] for miss in misses]
        what = batch_sizes_text(sizes) if any(sizes) else f"the {kind}"
        yield what + ("" if rank is None else f" of rank {rank}"), misses[0]


def _read_prompts(path: str) -> list[str]:
    lines = text_file.read("the prompts file", path, MAX_PROMPTS_BYTES).split("\n")
    return [line.lstrip("\ufeff") for line in lines if line.strip("\ufeff").strip()]


@contextlib.contextmanager
def _progress(engine: "Engine") -> Iterator["Progress"]:
    columns = ("Graphs", progress.BarColumn(), progress.MofNCompleteColumn())
    hidden = not output.errors.is_terminal or not engine.settings.graph_mode
    with progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        console=output.errors,
        transient=True,
        disable=hidden,
    ) as bar:
        task = bar.add_task("", total=len(engine.batch_sizes))

        def advance(report: Any) -> None:
            bar.advance(task)
            if report.status == "compiled":
                output.tell(f"compiled the graph for batch size {report.batch_size}")

        yield advance


def _report(engine: "Engine") -> dict[str, Any]:
    return {
        "model": engine.checkpoint.name,
        "graphs": [dataclasses.asdict(graph) for graph in engine.graphs],
        "kv_cache": engine.kv_cache.report(),
        "seconds": {stage: round(seconds, 3) for stage, seconds in engine.seconds.items()},
    }


def _summary(report: dict[str, Any]) -> str:
    statuses = [graph["status"] for graph in report["graphs"]]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    took = f" in {seconds:.2f} s" if (seconds := report["seconds"]["graphs"]) else ""
    cache = report["kv_cache"]
    return (
        f"Graphs: {counts or 'none (eager)'}{took}. KV cache: {output.size(cache['bytes'])} in "
        f"{cache['num_blocks']} blocks ({'reused' if cache['reused'] else 'new'} size)."
    )
