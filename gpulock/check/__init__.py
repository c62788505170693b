"""Proving that an environment works: audits that run nothing, and tests that run in subprocesses."""
