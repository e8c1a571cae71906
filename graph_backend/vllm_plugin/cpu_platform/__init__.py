"""A vLLM platform for a plain CPU, where vLLM has no other."""
