"""Start-up, prefill and decode beside llama.cpp, ONNX Runtime GenAI, torch.compile and eager.

Run it on a quiet machine.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_build
from measuring import SMOL, Target, arguments, report, run, spread
from workload import PREFILLS, STEP_SIZES

PEERS = ("llama", "onnx", "compile", "aot_compile", "eager")
TOOLS = {"ours": "contender.py", "ours_eager": "contender.py", "onnx": "contender_onnx.py"}
TOOLS["llama"] = "contender_llama.py"
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",  # our own kernels follow torch's choice
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "LD_LIBRARY_PATH": llama_build.AVX2_LIBRARIES,
}
Runs = dict[str, list[Any]]


def import_torch_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - started


def measure(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    def start(name: str, *more: str, folder: str = "") -> Any:
        (home := scratch / (folder or name)).mkdir(exist_ok=True)
        # Inductor keeps precompiled headers in the temporary folder, so a cold start gets its own.
        env = {"TORCHINDUCTOR_CACHE_DIR": home / "inductor", "TMPDIR": home} | limits
        options = ["--model", given.model, "--dtype", given.dtype, *more]
        return run(TOOLS.get(name, "contender_torch.py"), name, home, *options, env=env)

    limits = AVX2_ONLY if given.avx2 else {}
    cold: Runs = {}
    warm: Runs = defaultdict(list)
    stepped: Runs = defaultdict(list)
    warm["ours_eager"] = stepped["ours_eager"] = [start("ours_eager")]  # and downloads the model
    for name in ("ours", *given.peers):
        if name != "eager":
            cold[name] = [start(name, *["--no-steps"] * (name != "compile"))]
    if "compile" in given.peers:  # once only, since each of its starts takes minutes
        stepped["compile"], warm["compile"] = cold["compile"], [start("compile", "--no-steps")]
    memory = start("ours")  # with the eager runner's sizes
    start("ours", "--all-sizes", "--no-steps")
    # In turns, so that a noisy minute falls on all alike.
    bare = []
    for turn in range(given.rounds):
        bare.append(import_torch_seconds())
        warm["ours"].append(start("ours", "--no-steps"))
        stepped["ours"].append(start("ours", "--all-sizes"))
        for name in ("llama", "onnx"):
            if name in given.peers:
                warm[name].append(start(name))
        if "aot_compile" in given.peers:
            warm["aot_compile"].append(start("aot_compile", "--no-steps"))
        if "eager" in given.peers and not turn:
            warm["eager"].append(start("eager"))
    stepped |= {name: warm[name] for name in ("llama", "onnx", "eager") if name in warm}
    assert all(each["direct"] for each in (*warm["ours"], *stepped["ours"]))
    assert len({each["text"] for starts in warm.values() for each in starts}) == 1
    replies = {each["reply"] for starts in stepped.values() for each in starts if "reply" in each}
    assert len(replies) == 1 or given.dtype != "float32", replies  # rounding may turn a near tie

    def figure(runs: Runs, field: str) -> dict[str, Any]:
        return {name: spread(each[field] for each in starts) for name, starts in runs.items()}

    def by_size(field: str) -> dict[str, Any]:
        return {
            name: {size: spread(each[field][size] for each in starts) for size in starts[0][field]}
            for name, starts in stepped.items()
            if starts[0].get(field)
        }

    return {
        "model": given.model,
        "dtype": given.dtype,
        "avx2": given.avx2,
        "import_torch_seconds": spread(bare),
        "cold_process_seconds": figure(cold, "process"),
        "warm_process_seconds": figure(warm, "process"),
        "prefill_ms": by_size("prefills"),
        "step_ms": by_size("steps"),
        "read_weights_ms": spread(each["read_weights"] for each in stepped["ours"]),
        "peak_mib": figure(stepped | {"ours": [memory]}, "peak_mib"),
    }


def targets(figures: dict[str, Any]) -> Iterator[Target]:
    def median(*path: object) -> float:
        found = figures
        for name in path:
            found = found[str(name)]
        return float(found["median"])

    def gain(section: str, peer: str, *size: int) -> float:
        return median(section, peer, *size) / median(section, "ours", *size)

    warm = median("warm_process_seconds", "ours") / median("import_torch_seconds")
    yield Target("warm start, of importing torch", warm, at_most=1.2)
    reads = median("step_ms", "ours", 1) / median("read_weights_ms")
    yield Target("step of 1, of reading the weights", reads, at_most=1.15)
    yield Target("peak memory, of our eager's", 1 / gain("peak_mib", "ours_eager"), at_most=1.1)
    for peer in sorted({"llama", "onnx"} & figures["step_ms"].keys()):
        least = 1.5 if figures["dtype"] == "bfloat16" else 1
        for n in PREFILLS:
            yield Target(f"prefill of {n}, against {peer}", gain("prefill_ms", peer, n), least)
        for n in STEP_SIZES:
            wanted = 1 if n == 1 or figures["avx2"] else max(least, 1.3)
            yield Target(f"step of {n}, against {peer}", gain("step_ms", peer, n), wanted)
    if "compile" in figures["step_ms"]:
        yield Target("cold start, against compile", gain("cold_process_seconds", "compile"), 4)
        yield Target("step of 1, against compile", gain("step_ms", "compile", 1), 1.5)
    for peer in sorted({"eager", "ours_eager"} & figures["step_ms"].keys()):
        worst = min(gain("step_ms", peer, size) for size in figures["step_ms"][peer])
        yield Target(f"step, worst size, against {peer}", worst, 1)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--avx2", action="store_true", help="limit us and llama.cpp to AVX2")
    given = parser.parse_args()
    if given.avx2 and "onnx" in given.peers:
        parser.error("the peer onnx cannot be limited to AVX2; leave it out of --peers")
    if given.dtype != "float32" and "onnx" in given.peers:
        parser.error("the peer onnx is built in float32 only; leave it out of --peers")
    if "llama" in given.peers:
        llama_build.build(with_avx2=given.avx2)
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(given, Path(scratch))
    report(figures, targets(figures), given.output)


if __name__ == "__main__":
    main()
