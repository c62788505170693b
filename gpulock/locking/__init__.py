"""Locking a project: the solver, joined to the indexes, the native layer and the lockfile."""
