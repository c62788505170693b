"""Readers for ELF and PE files and the GPU code in them. What they cannot understand is None: unknown."""
