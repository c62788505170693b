"""The one check for paths that come from an archive, a RECORD, a script's name or a lockfile."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path

from gpulock.errors import GpulockError

# Backslashes and drives are refused on every system, so that a name means the same everywhere.
_FORBIDDEN = re.compile(r"[\0\n\r\\]|^/|^[A-Za-z]:" + (r"|:|[^./][. ]+(/|$)|\. +(/|$)" if os.name == "nt" else ""))


class UnsafePath(GpulockError):
    def __init__(self, relative: str, origin: str = "") -> None:
        super().__init__(f"{origin}{': ' if origin else ''}the path {relative!r} leads outside its folder")


def normalised(relative: str, origin: str = "") -> str:
    """`relative` without `.` and `..`, if it names something below its folder. For trees that hold no links."""
    path = posixpath.normpath(relative)
    if _FORBIDDEN.search(path) or path == "." or path.partition("/")[0] == "..":
        raise UnsafePath(relative, origin)
    return path


def all_normalised(paths: list[str], origin: str = "") -> list[str]:
    """As `normalised` for each. One look at them all shows that they are plain, as an archive's nearly always are."""
    joined = f"/{'/'.join(paths)}/"
    if os.name != "nt" and not any(sign in joined for sign in ("//", "/./", "/../", *"\0\n\r\\:")):
        return paths
    return [normalised(path, origin) for path in paths]


def inside(root: Path, relative: str, origin: str = "") -> Path:
    """`root / relative`, unless that, or a link among its folders, leads out of `root`. `origin` is for the error."""
    path = root / normalised(relative, origin)
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(root)):
        raise UnsafePath(relative, origin)
    return path
