"""Prints where this interpreter finds modules and libraries, as one line of Python. Run it with `python -c`."""

import os  # loaded before any program starts; another import could find a namesake in the current folder
import sys

try:
    with open("/proc/self/maps") as maps:
        loaded = sorted({line[line.index("/") : -1] for line in maps if ".so" in line and "/" in line})
except (OSError, ValueError):
    loaded = []

facts = {
    "version": ".".join(map(str, sys.version_info[:3])),
    "prefix": sys.prefix,
    "path": [os.path.abspath(folder) for folder in sys.path if folder],
    "loaded": loaded,
}
sys.stdout.write("\n" + repr(facts).encode("ascii", "backslashreplace").decode() + "\n")
