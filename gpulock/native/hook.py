"""Written by gpulock. Loads a package's native libraries when the package is first imported.

The loader reuses a library that is already loaded, so the package finds them with no LD_LIBRARY_PATH.
This runs at every start of Python 3.6 or later: it imports nothing until it has work.
"""

import os
import sys

# For each top-level module: globs for its libraries in loading order, absolute or relative to this file's folder.
LIBRARIES = {}  # type: dict[str, list[str]]


class Preloader:
    """An import finder that finds nothing, and is asked before those that do."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        for pattern in LIBRARIES.pop(name, ()):
            for library in _matching(pattern):
                _load(library)


def _matching(pattern: str) -> "list[str]":
    import glob

    here = glob.escape(os.path.dirname(os.path.abspath(__file__)))
    return sorted(map(os.path.normpath, glob.glob(os.path.join(here, pattern))))


if sys.platform == "win32":

    def _load(library: str) -> None:
        folder = os.path.dirname(library)
        if hasattr(os, "add_dll_directory"):
            os.add_dll_directory(folder)
        if folder not in os.environ.get("PATH", "").split(os.pathsep):  # for libraries that load others themselves
            os.environ["PATH"] = folder + os.pathsep + os.environ.get("PATH", "")

else:

    def _load(library: str, tried: "tuple[str, ...]" = ()) -> None:
        try:
            import ctypes

            ctypes.CDLL(library)
        except (ImportError, OSError) as error:
            # Not all of NVIDIA's wheels have a run path to the others that they need.
            needed = str(error).partition(":")[0]
            found = [] if "/" in needed or needed in tried else _matching("nvidia/*/lib/" + needed)
            if found:
                _load(found[0], (*tried, needed))
                _load(library, (*tried, needed))
            elif sys.flags.verbose:  # the package says so itself, if it can't do without
                sys.stderr.write("# gpulock could not preload " + library + ": " + str(error) + "\n")


if LIBRARIES:
    sys.meta_path.insert(0, Preloader())
