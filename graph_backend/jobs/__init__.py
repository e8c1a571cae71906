"""`graph-cache run`: a job as it would run by itself, and a process that keeps its kernels."""
