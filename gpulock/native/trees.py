"""Copying folders that hold symbolic links, with large binaries shared."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from gpulock.store.paths import inside
from gpulock.store.placing import Placer


def entries_under(root: Path) -> Iterator[tuple[str, Path]]:
    """Files and links, each with its relative path. Links to folders are not entered."""
    for parent, folders, files in os.walk(root):
        folders.sort()
        for name in (*sorted(files), *(name for name in folders if Path(parent, name).is_symlink())):
            yield Path(parent, name).relative_to(root).as_posix(), Path(parent, name)


def vacant(root: Path, relative: str, origin: str = "") -> Path:
    """A checked path whose folder exists. A file already there is unlinked, as it may be shared with the cache."""
    path = inside(root, relative, origin)
    path.parent.resolve().mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or path.is_file():
        path.unlink()
    return path


def place_entry(source: Path, destination: Path, placer: Placer) -> None:
    if not source.is_symlink():
        placer.place_file(source, str(destination), bool(source.stat().st_mode & 0o100))
    elif not destination.is_dir():
        destination.symlink_to(os.readlink(source))
