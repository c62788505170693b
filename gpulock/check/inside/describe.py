"""Prints where this interpreter finds modules and libraries, as one line of JSON. Run it with `python -c`."""

import sys

sys.path[:] = [folder for folder in sys.path if folder]  # the current folder may hold a json.py

import json  # noqa: E402
import os  # noqa: E402

try:
    with open("/proc/self/maps") as maps:
        loaded = sorted({line[line.index("/") : -1] for line in maps if ".so" in line and "/" in line})
except (OSError, ValueError):
    loaded = []

facts = {
    "version": ".".join(map(str, sys.version_info[:3])),
    "prefix": sys.prefix,
    "path": [os.path.abspath(folder) for folder in sys.path],
    "loaded": loaded,
}
sys.stdout.write("\n" + json.dumps(facts) + "\n")
