"""The lockfile, gpulock.lock."""
