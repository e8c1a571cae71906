"""What triton-ascend would do for vllm-ascend: Triton's own interpreter, on the mock NPU."""
