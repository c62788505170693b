"""The names of an environment's own files, from its root. The idle path reads this module: it imports nothing slow."""

import os

DEFAULT_FOLDER = ".venv"
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
SETTINGS = "pyvenv.cfg"

MARKER = ".gpulock"  # a folder: making one is a single step, so gpulock's claim is never half written
STATE = f"{MARKER}/state.json"
STAMP = f"{MARKER}/stamp.json"
LOCK = f"{MARKER}/lock"
WORK = f"{MARKER}/work"  # exists only while a sync is under way, or after one was killed
