"""What vllm-ascend compiles by itself, kept in our cache."""
