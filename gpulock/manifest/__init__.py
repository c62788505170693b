"""The manifest: gpulock.toml, or [tool.gpulock] in pyproject.toml."""
