"""Kernels for linear attention. vllm-ascend imports them for every model, and they need CANN."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*arguments, **keywords):
        raise RuntimeError(f"the mock of CANN has no kernel for fla_npu's {name}")

    return kernel
