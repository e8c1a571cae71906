import os

from support import engine, processes

os.environ.update(engine.OFFLINE)
os.environ.pop("VLLM_PLUGINS", None)
os.environ.pop("VLLM_WORKER_MULTIPROC_METHOD", None)
processes.PRELOADED += ["vllm.entrypoints.llm", "vllm.model_executor.models.transformers"]
