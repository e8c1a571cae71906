import os

from support import processes

# vLLM reports usage and probes a public address unless it is told not to.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
)
os.environ.pop("VLLM_PLUGINS", None)
processes.PRELOADED += ["vllm.entrypoints.llm", "vllm.model_executor.models.transformers"]
