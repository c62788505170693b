"""What the name of a wheel or an sdist says."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from packaging.utils import canonicalize_name
from packaging.version import Version

SDIST_SUFFIXES = (".tar.gz", ".zip", ".tar.bz2", ".tgz", ".tar.xz", ".tar")

_WHEEL = re.compile(r"(\w[\w.]*)-([\w.+!]+)(?:-\d[\w.]*)?-\w[\w.]*-\w[\w.]*-\w[\w.]*\.whl", re.ASCII)
_USUAL_SDIST = re.compile(r"(\w[\w.]*)-([\w.+!]+)\.tar\.gz", re.ASCII)
_PLAIN_NAME = re.compile(r"\w[\w.+!-]*", re.ASCII)

_normalised = lru_cache(maxsize=4096)(canonicalize_name)
parse_version = lru_cache(maxsize=1 << 15)(Version)


def file_version(name: str, project: str) -> str | None:
    """The version in the name of one of this project's wheels or sdists."""
    if wheel := _WHEEL.fullmatch(name):
        return _version_of(wheel[1], wheel[2], project)
    if sdist := _USUAL_SDIST.fullmatch(name):
        return _version_of(sdist[1], sdist[2], project)
    suffix = next((suffix for suffix in SDIST_SUFFIXES if name.endswith(suffix)), None)
    if suffix and _PLAIN_NAME.fullmatch(name):
        for prefix, version in _splits(name.removesuffix(suffix)):
            if _version_of(prefix, version, project):
                return version
    return None


def possible_projects(name: str) -> list[str]:
    """The projects that a file may belong to, likeliest first: an old sdist's name can be read in several ways."""
    projects = (str(_normalised(prefix)) for prefix, _ in _splits(name))
    return [project for project in projects if file_version(name, project)][::-1]


def _splits(stem: str) -> Iterator[tuple[str, str]]:
    return ((stem[: dash.start()], stem[dash.end() :]) for dash in re.finditer("-", stem))


@lru_cache(maxsize=1 << 14)
def _version_of(name: str, version: str, project: str) -> str | None:
    try:
        return version if _normalised(name) == project and parse_version(version) else None
    except ValueError:
        return None
