"""Locked source builds: their environments, their backends, and the cache of wheels that they make."""
