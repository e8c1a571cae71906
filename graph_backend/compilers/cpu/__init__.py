"""Native code for a CPU: Inductor's kernels and our own, linked so that a step is one call."""
