"""Knowing in a few milliseconds that there is nothing to do.

A full sync leaves a stamp: what it observed, and what it concluded. While the observations hold, so does the
conclusion. In any doubt the answer is None, and a full sync decides. This imports nothing slow and writes nothing.
"""

from __future__ import annotations

import json
import os

from gpulock import __version__
from gpulock.environment.names import DEFAULT_FOLDER, STAMP
from gpulock.sync.watch import machine_fingerprint, still_hold

TYPE_CHECKING = False  # importing typing would cost as much as all the rest
if TYPE_CHECKING:
    from typing import Any


class Request:
    """The options that bear on whether there is anything to do. See SyncOptions."""

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.target: str | None = None
        self.frozen = False
        self.groups: list[str] = []
        self.no_groups: list[str] = []
        self.extras: list[str] = []


class Synced:
    def __init__(self, folder: str, stamp: dict[str, Any], choice: dict[str, Any], exact: bool) -> None:
        self.folder = folder
        self.target: str = stamp["target"]
        self.modules: list[str] = stamp["modules"]
        self.warning: str | None = choice["warning"] if exact or choice["surprising"] else None


def select_groups(groups: list[str], no_groups: list[str], extras: list[str]) -> set[str]:
    return {"main", "dev", *groups, *(f"extra:{extra}" for extra in extras)} - {*no_groups}


def find_synced(start: str, request: Request) -> Synced | None:
    try:
        manifest = _nearest_manifest(start)
        for folder in _folders(os.path.dirname(manifest)) if manifest else ():
            if synced := _answer(folder, manifest, request):
                return synced
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _nearest_manifest(folder: str) -> str:
    """The nearest file that may be one. The stamp says which was."""
    while True:
        if os.path.isfile(path := os.path.join(folder, "gpulock.toml")):
            return path
        if os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
            with open(path, "rb") as file:
                if b"gpulock" in file.read().replace(b"\0", b""):
                    return path
        if folder == (folder := os.path.dirname(folder)):
            return ""


def _folders(root: str) -> list[str]:
    if named := os.environ.get("GPULOCK_VENV"):
        return [os.path.abspath(os.path.join(root, os.path.expanduser(named)))]
    return [os.path.join(root, name) for name in sorted(os.listdir(root)) if name.startswith(DEFAULT_FOLDER)]


def _answer(folder: str, manifest: str, request: Request) -> Synced | None:
    if not os.path.isfile(path := os.path.join(folder, STAMP)):
        return None
    with open(path, "rb") as file:
        stamp = json.load(file)
    place = [__version__, manifest, folder, bool(os.environ.get("GPULOCK_VENV"))]
    name = request.target or os.environ.get("GPULOCK_TARGET")
    if stamp["place"] != place or (name and name != stamp["target"]):
        return None
    choice = stamp["named" if name else "unnamed"]
    if not choice or not (request.frozen or stamp["lock-is-current"]) or not _has_groups(stamp, request):
        return None
    if not stamp["machine"] or stamp["machine"] != machine_fingerprint() or not still_hold(stamp["observations"]):
        return None
    return Synced(folder, stamp, choice, request.exact)


def _has_groups(stamp: dict[str, Any], request: Request) -> bool:
    known, present = {*stamp["known-groups"]}, {*stamp["groups"]}
    named = select_groups([*request.groups, *request.no_groups], [], request.extras)
    if named - {"main", "dev"} - known or any(":" in group for group in (*request.groups, *request.no_groups)):
        return False
    wanted = select_groups(request.groups, request.no_groups, request.extras) & known
    return wanted == present and stamp["exact"] if request.exact else wanted <= present
