"""Toolkits, compilers, libraries and interpreters that gpulock supplies without root."""
