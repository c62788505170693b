"""What can be read from a lockfile that a merge left with conflict markers.

Neither side is a lockfile that anyone wrote: each has the other's changes wherever git merged them cleanly. So a
package may name a file that only the other side lists, or a dependency that only the other side holds.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from gpulock.documents import Table, parse_toml
from gpulock.errors import MalformedFile
from gpulock.lockfile.model import Lock, LockedTarget, Package
from gpulock.lockfile.read import ConflictedLock, Files, read_files, read_package, read_target


def salvage(conflict: ConflictedLock) -> Lock:
    """Where both sides pin a package, the newer pin is kept: one of them upgraded it."""
    files: Files = {}
    indexes: dict[str, str] = {}
    tables: list[tuple[str, Table]] = []
    for text in conflict.sides:
        with suppress(MalformedFile):
            side = parse_toml(text, conflict.path)
            files |= read_files(side)
            indexes |= side.text_map("indexes")
            tables += side.subtables("targets").items()
    targets: dict[str, LockedTarget] = {}
    for name, table in tables:
        with suppress(MalformedFile, InvalidVersion):
            both = [*(targets[name].packages if name in targets else ()), *_take_packages(table, files)]
            newest = {package.name: package for package in sorted(both, key=lambda each: Version(each.version))}
            targets[name] = replace(read_target(name, table, files), inputs="merged", packages=tuple(newest.values()))
    return Lock(targets, indexes)


def _take_packages(target: Table, files: Files) -> list[Package]:
    """Those that can be read, each on its own. The table is left without any."""
    packages = []
    for name, row in target.subtables("packages").items():
        with suppress(MalformedFile):
            packages.append(read_package(name, row, files))
    target.values.pop("packages", None)
    return packages
