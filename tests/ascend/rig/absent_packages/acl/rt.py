"""CANN's Python binding. vllm-ascend imports it for every start, and calls it in sleep mode."""


def memcpy(*arguments):
    raise RuntimeError("the mock of CANN has no sleep mode")
