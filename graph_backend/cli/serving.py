"""The commands `warm` and `explain`, and what `generate` shares with them."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress

from graph_backend import _requirements
from graph_backend._errors import ModelError, SettingError
from graph_backend.cache.explain import batch_sizes_text
from graph_backend.cache.kinds.graph import GraphRecord
from graph_backend.cache.layered import Cache
from graph_backend.cli import output, running
from graph_backend.cli.options import CacheDir, Json, text, with_model_options
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start import start as runner
from graph_backend.settings import Settings, load, parse_options
from graph_backend.settings import parsing as parse

if TYPE_CHECKING:
    from graph_backend.graphs.load import Progress
    from graph_backend.runner.engine import Engine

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
    report = _start(given | {"cache_dir": cache_dir}, engine, vllm_arguments, check_only=check)
    if json:
        output.as_json(report)
    else:
        rows: list[tuple[Any, ...]] = [
            (g["batch_size"] or "prefill", g["status"], (g["id"] or "-")[:12])
            for g in (*report["graphs"], *report.get("prefill_graphs", ()))
        ]
        if rows:
            output.table(("Batch size", "Status", "Entry"), rows)
        if folders := report.get("folders"):
            rows = [(f["rank"], f["kind"], f["status"], f["files"], f["id"][:12]) for f in folders]
            output.table(("Rank", "Folder", "Status", "Files", "Entry"), rows)
        output.say(summary_of(report))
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
    """Say why graphs are not in the cache, or a start is not direct.

    Without a model, say which kernels `run` would restore. The job's command may follow --.
    """
    if engine == "runner" and all(value is None for value in given.values()):
        return running.explain(vllm_arguments or [], cache_dir, json)
    report = _start(given | {"cache_dir": cache_dir}, engine, vllm_arguments, check_only=True)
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
    # A miss is reason enough for a full start.
    if (start := report.get("start")) and not report["misses"]:
        output.say(
            "Start: direct." if start["direct"] else f"Start: full, since {start['reason']}."
        )
    output.say(summary_of(report))


def _start(
    given: dict[str, Any], name: str, vllm_arguments: list[str] | None, *, check_only: bool
) -> dict[str, Any]:
    if parse.choice("--engine", name, ("runner", "vllm")) == "vllm":
        from graph_backend.vllm_plugin import warming

        values = parse_options(given)
        _requirements.import_torch()
        return warming.start(values, vllm_arguments or (), check_only=check_only)
    if vllm_arguments:
        raise SettingError(f"{vllm_arguments[0]!r} is no option of ours; it needs --engine vllm")
    settings = load(parse_options(given) | {"no_compile": False, "must_store": not check_only})
    if not (settings.graph_mode and settings.use_cache):
        raise SettingError("these settings turn graph mode or its cache off; remove that setting")
    if check_only:
        with _refusing_entry_names(settings):
            engine, misses = runner.check(settings, lambda text: _hide_transformers_progress())
        return report_of(engine) | {"misses": misses} | start_report(engine)
    # A full start is what checks the graphs against the model.
    return report_of(start_engine(settings, direct=False)) | {"misses": []}


def start_engine(
    settings: Settings,
    *,
    direct: bool = True,
    encode: Callable[[Text], None] = lambda text: None,
    first: runner.FirstUse | None = None,
) -> "Engine":
    """Starts the runner with a progress bar. `encode` is called before any weight is read."""

    def before_weights(text: Text) -> None:
        _hide_transformers_progress()
        encode(text)

    bar = functools.partial(_progress_bar, len(settings.buckets()) + 1, set())
    with _refusing_entry_names(settings):
        return runner.start(
            settings, direct=direct, before_weights=before_weights, progress=bar, first=first
        )


def _hide_transformers_progress() -> None:
    if not output.errors.is_terminal and (transformers := sys.modules.get("transformers")):
        transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def _refusing_entry_names(settings: Settings) -> Iterator[None]:
    """`list` shows the names of models that were never loaded from a checkpoint, too."""
    try:
        yield
    except ModelError as error:
        for record in Cache(settings.cache_dir, writable=False).recent(GraphRecord, None):
            if (record.model, record.kv_plan) == (settings.model, None):
                raise ModelError(
                    f"{settings.model} is not a checkpoint, but the name of entries from capture "
                    "or torch.compile; to see why those miss, run their program with "
                    "VLLM_ASCEND_TRACE_RECOMPILES=1"
                ) from error
        raise


def _distinct_misses(report: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields one miss for each rank and reason, with the batch sizes that it stands for."""
    groups: dict[Any, list[dict[str, Any]]] = {}
    for miss in report["misses"]:
        groups.setdefault((miss.get("rank"), miss.get("kind"), miss["reason"]), []).append(miss)
    for (rank, kind, _), misses in groups.items():
        sizes = [miss["batch_size"] for miss in misses]
        what = f"the {kind}" if kind else batch_sizes_text(sizes)
        yield what + ("" if rank is None else f" of rank {rank}"), misses[0]


@contextlib.contextmanager
def _progress_bar(graphs: int, ready: set[int]) -> Iterator["Progress"]:
    columns = ("Graphs", progress.BarColumn(), progress.MofNCompleteColumn())
    bar = progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=output.errors, transient=True
    )
    # Not by its `disable`, with which an older rich still prints an empty line.
    with bar if output.errors.is_terminal else contextlib.nullcontext():
        task = bar.add_task("", total=graphs, completed=len(ready))

        def advance(report: Any) -> None:
            ready.add(report.batch_size)
            bar.update(task, completed=len(ready))
            if report.status == "compiled":
                output.tell(f"compiled the graph for {batch_sizes_text([report.batch_size])}")

        yield advance


def report_of(engine: "Engine") -> dict[str, Any]:
    return {
        "model": engine.settings.model,
        "graphs": [dataclasses.asdict(graph) for graph in engine.graphs],
        "prefill_graphs": [dataclasses.asdict(graph) for graph in engine.prefill_graphs],
        "kv_cache": engine.kv_cache.report(),
        "seconds": {stage: round(seconds, 3) for stage, seconds in engine.seconds.items()},
    }


def start_report(engine: "Engine") -> dict[str, Any]:
    return {"start": {"direct": not engine.why_not_direct, "reason": engine.why_not_direct}}


def summary_of(report: dict[str, Any]) -> str:
    statuses = [each["status"] for each in (*report["graphs"], *report.get("prefill_graphs", ()))]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    took = f" in {seconds:.2f} s" if (seconds := report["seconds"]["graphs"]) else ""
    cache = report["kv_cache"]
    return (
        f"Graphs: {counts or 'none (eager)'}{took}. KV cache: {output.size(cache['bytes'])} in "
        f"{cache['num_blocks']} blocks ({'reused' if cache['reused'] else 'new'} size)."
    )
