"""The host's share of a start on the Ascend path, beside torchair's own `cache_compile`.

Run it under `tests/ascend/run`. Both sides run on the mock of CANN, so this is host time only:
tracing, converting, storing and loading. Running GE's graphs is left out on both sides. Our
comparisons with eager are counted, although their operators run on the CPU here.
"""

import functools
import tempfile
import time
import types
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from measuring import Target, arguments_or_start, report, run, spread

SIZES = (1, 2, 4, 8)


class HostClock:
    def __init__(self) -> None:
        self._started, self._on_device = time.perf_counter(), 0.0

    def leave_out(self, owner: Any, name: str) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def timed(*given: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*given)
            finally:
                self._on_device += time.perf_counter() - started

        setattr(owner, name, timed)

    def seconds(self) -> float:
        return time.perf_counter() - self._started - self._on_device


def start(name: str, folder: str, model: str) -> float:
    import torch
    import torchair._ge_concrete_graph.ge_converter.custom
    import torchair.ops._npu_fused_infer_attention_score
    from contender import engine_without_graphs
    from mock_cann import graph_engine

    from graph_backend.compilers.ascend import converters
    from graph_backend.kernels.kv_write import on_npu as kv_write_on_npu
    from graph_backend.kernels.paged_attention import on_npu as attention_on_npu
    from graph_backend.runner.model import attention, model_steps

    given = {"model": model, "batch_sizes": SIZES, "max_model_len": 2048, "cache_dir": folder}
    engine = engine_without_graphs(**given, kv_budget="1GB")
    clock = HostClock()
    clock.leave_out(graph_engine.TorchNpuGraphBase, "run")
    if name == "ours":
        # The decode graphs alone, since the peer has no graph for a prefill.
        engine.source.load_graphs(engine.dummy_runs, replace(engine.spec(), dynamic=None))
        return clock.seconds()

    # The same model and KV cache, calling the vendor's attention as its users do.
    attend, write = torch.ops.air.npu_fused_infer_attention_score, kv_write_on_npu
    attention.paged_kv_write = functools.partial(write, scatter=converters._scatter)
    attention.paged_attention = lambda *a: attention_on_npu(*a, attend=attend, lengths=a[4])
    config = torchair.CompilerConfig()
    config.experimental_config.tiling_schedule_optimize = True
    for size in SIZES:
        # It caches one graph for a function, so each size needs a function of its own.
        code = model_steps.ModelSteps.forward.__code__.replace(co_name=f"forward_{size}")
        step: Callable[..., Any] = torchair.inference.cache_compile(
            types.MethodType(types.FunctionType(code, vars(model_steps)), engine.steps),
            config=config,
            dynamic=False,
            cache_dir=f"{folder}/{size}",
            ge_cache=True,
        )
        with torch.no_grad():
            step(*engine.steps.decode_inputs([(5, 0, [row]) for row in range(size)]), None)
    assert len(list(Path(folder).rglob("compiled_module"))) == len(SIZES)
    return clock.seconds()


def main() -> None:
    given = arguments_or_start(__doc__, start)
    times: dict[str, list[float]] = {"ours": [], "cache_compile": []}
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(1 + given.rounds):
            for name, taken in times.items():
                folder = f"{scratch}/{name}"
                taken.append(run(Path(__file__).name, name, folder, given.model))
    cold = {name: round(taken[0], 1) for name, taken in times.items()}
    warm = {name: spread(taken[1:]) for name, taken in times.items()}
    warm_gain = warm["cache_compile"]["median"] / warm["ours"]["median"]
    targets = [
        Target("cold start, host time only", cold["cache_compile"] / cold["ours"], 2),
        Target("warm start, host time only", warm_gain, 1),
    ]
    report(
        {"model": given.model, "cold_seconds": cold, "warm_seconds": warm}, targets, given.output
    )


if __name__ == "__main__":
    main()
