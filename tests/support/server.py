"""`vllm serve` on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.processes import PATIENCE


@contextlib.contextmanager
def serving(model, *flags, env, cwd=None):
    """Gives the address of a server whose model is named `tiny`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "tiny"]
    variables = {name: str(value) for name, value in (os.environ | env).items() if value}
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, env=variables, cwd=cwd, stdout=log, stderr=log)
        try:
            _wait_for(address := f"http://127.0.0.1:{port}", server, Path(log.name))
            yield address
        finally:
            server.terminate()
            server.wait(PATIENCE)


def counters(address, rank=0):
    return {
        (sample.name.removeprefix("ascend_graph_"), sample.labels.get("bucket")): sample.value
        for family in text_string_to_metric_families(_fetch(f"{address}/metrics"))
        for sample in family.samples
        if sample.name.startswith("ascend_graph_") and sample.labels["rank"] == str(rank)
    }


def _fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


def _wait_for(address, server, log):
    for _ in range(PATIENCE):
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return _fetch(f"{address}/health")
        time.sleep(1)
    raise AssertionError(log.read_text())
