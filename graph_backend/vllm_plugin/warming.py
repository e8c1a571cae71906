"""Starts vLLM as `vllm serve` would, to build or look for the graphs that it will load."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graph_backend import _versions, _workspace
from graph_backend._errors import GraphError, SettingError, VersionError, summary
from graph_backend._log import logger
from graph_backend.settings import additional_config
from graph_backend.vllm_plugin import NAME, allowlist, compat, configuring, first_requests

_AS_IN_VLLM = (
    *("model", "max_num_seqs", "max_model_len", "dtype", "block_size"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_batched_tokens", "revision"),
)
_AS_KEYS = {"cache_dir": "graph_cache_dir", "compiler": "graph_compiler"}
_SECONDS_TO_END = 5


def start(
    values: Mapping[str, Any], arguments: Sequence[str], *, check_only: bool
) -> dict[str, Any]:
    """Returns the report of `warm`. `values` are our parsed options, and `arguments` vLLM's own."""
    if (version := _versions.installed("vllm")) is None:
        raise SettingError("--engine vllm needs vLLM; install it as docs/vllm.md says")
    if reason := compat.why_untested(version):
        raise VersionError(
            f"cannot look for this engine's graphs: {reason}; to cache its kernels, start "
            "`vllm serve` once with enable_graph_mode"
        )
    if problem := allowlist.problem():
        raise SettingError("; ".join(problem))
    # As `vllm serve` does: a forked worker cannot use an NPU that its parent has looked at.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    started = time.perf_counter()
    with _output_to_stderr():
        warm = configuring.WarmOptions(check_only, not check_only, values.get("kv_budget"))
        try:
            reports = asyncio.run(_run(_engine_args(values, arguments), warm))
        except GraphError:
            raise
        except Exception as error:
            raise GraphError(f"vLLM did not start ({summary(error)}); see its log above") from error
        finally:
            _clean_up_after_workers()
    graphs = max(report["seconds"]["graphs"] for report in reports)
    return {
        "model": reports[0]["model"],
        "graphs": [graph for report in reports for graph in report["graphs"]],
        "folders": [folder for report in reports for folder in report["folders"]],
        "misses": [miss for report in reports for miss in report["misses"]],
        "kv_cache": reports[0]["kv_cache"],
        "seconds": {"weights": round(time.perf_counter() - started - graphs, 3), "graphs": graphs},
    }


def _clean_up_after_workers() -> None:
    """vLLM kills one that is slow to stop, and its private folder would stay in the image."""
    for process in multiprocessing.active_children():
        process.join(_SECONDS_TO_END)
    _workspace.remove_abandoned()


async def _run(engine_args: Any, warm: configuring.WarmOptions) -> list[dict[str, Any]]:
    """Starts the server's own kind of engine, sends it requests, and returns each rank's report."""
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    # asyncio would hold back a Ctrl-C until the first `await`, which is minutes away.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    server = UsageContext.OPENAI_API_SERVER  # its defaults for batching are not those of `LLM`
    setattr(engine_args, NAME, warm)
    vllm_config = engine_args.create_engine_config(server)
    configuring.config_of(vllm_config).warm = warm
    rounds = [] if warm.check_only else first_requests.of(vllm_config)
    engine = AsyncLLM.from_vllm_config(vllm_config, usage_context=server, disable_log_stats=True)

    async def ask(prompt: Any, sampling: Any, rank: int) -> None:
        try:
            async for _ in engine.generate(
                prompt, sampling.clone(), uuid.uuid4().hex, data_parallel_rank=rank
            ):
                pass
        except compat.request_errors() as error:  # such as some sampling under speculation
            logger.info("left out a warm-up request: %s", summary(error))

    try:
        ranks = range(len(engine.engine_core.core_engines))
        for requests in rounds:
            await asyncio.gather(*(ask(*each, rank) for each in requests for rank in ranks))
        return await compat.call_every_worker(engine, "graph_report")
    finally:
        engine.shutdown()


def _engine_args(values: Mapping[str, Any], arguments: Sequence[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs

    if values.get("device", "auto") != "auto":
        raise SettingError("vLLM's platform chooses the device; leave out --device")
    if sizes := values.get("batch_sizes"):
        values = {"max_num_seqs": sizes[-1], **values}
    flags = [f"--{name.replace('_', '-')}={values[name]}" for name in _AS_IN_VLLM if name in values]
    if "additional_config" in values:
        flags.append(f"--additional-config={json.dumps(values['additional_config'], default=str)}")
    parser = compat.server_argument_parser("graph-cache warm --engine vllm ... --")
    parsed = parser.parse_args([*flags, *arguments])
    if parsed.headless or parsed.nnodes > 1 or parsed.data_parallel_rank is not None:
        raise SettingError(
            "warm starts one machine's engine; on several, start `vllm serve` once with "
            "enable_graph_mode, and each stores what it builds"
        )
    engine_args = AsyncEngineArgs.from_cli_args(parsed)
    ours, others = additional_config.split(engine_args.additional_config)
    keyed = additional_config.values(ours)
    if not (keyed.get("enable_graph_mode", True) and keyed.get("use_cache", True)):
        raise SettingError("these settings turn graph mode or its cache off; remove that setting")
    ours |= {key: str(values[name]) for name, key in _AS_KEYS.items() if name in values}
    ours |= {"graph_batch_sizes": list(sizes)} if sizes else {}
    engine_args.additional_config = (
        others | ours | {"enable_graph_mode": True, "graph_no_compile": False}
    )
    return engine_args


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """vLLM and its processes log to stdout, which is for our result."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
