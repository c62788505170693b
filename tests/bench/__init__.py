"""gpulock, uv and pip in turn on the same work. docs/performance.md says how to run it."""
