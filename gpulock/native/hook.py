"""Written by gpulock. Loads a package's native libraries when the package is first imported.

The loader reuses a library that is already loaded, so the package finds them with no LD_LIBRARY_PATH.
This runs at every start of Python 3.6 or later: it imports nothing until it has work.
"""

import os
import sys

# For each top-level module: its libraries, dependencies first, absolute or relative to this file's folder.
LIBRARIES = {}  # type: dict[str, list[str]]


class Preloader:
    """An import finder that finds nothing, and is asked before those that do."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        for library in LIBRARIES.pop(name, ()):
            _load(os.path.abspath(os.path.join(os.path.dirname(__file__), library)))


def _load(library: str) -> None:
    if sys.platform == "win32":
        folder = os.path.dirname(library)
        if os.path.isdir(folder) and hasattr(os, "add_dll_directory"):
            os.add_dll_directory(folder)
        if folder not in os.environ.get("PATH", "").split(os.pathsep):  # for libraries that load others themselves
            os.environ["PATH"] = folder + os.pathsep + os.environ.get("PATH", "")
    else:
        try:
            import ctypes

            ctypes.CDLL(library)
        except (ImportError, OSError) as error:  # the package says so itself, if it can't do without
            if sys.flags.verbose:
                sys.stderr.write("# gpulock could not preload " + library + ": " + str(error) + "\n")


if LIBRARIES:
    sys.meta_path.insert(0, Preloader())
