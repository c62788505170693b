"""Packages that wrote over each other's files. Each still looks installed."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from gpulock.binaries.libraries import is_library
from gpulock.check.findings import Finding, Status, listing
from gpulock.check.inventory import Installed
from gpulock.check.packages import has_digest
from gpulock.progress import count
from gpulock.recipes.book import RecipeBook
from gpulock.recipes.conditions import matches_any

_MOST_HASHED_BYTES = 64 << 20  # enough to tell whose files are there


def overlaps(installed: Sequence[Installed], book: RecipeBook, remedy: str) -> Iterator[Finding]:
    for (first, second), paths in _disputed(installed).items():
        family = book.family(first.name) if book.key(first.name) == book.key(second.name) else None
        libraries = [path for path in paths if is_library(os.path.basename(path))]
        if not (family or libraries or any(path.endswith(".py") for path in paths)):
            status = Status.NOTE
        elif family and _stand_in(first, second, book):
            status = Status.WARNING
        else:
            status = Status.FAILED if family or libraries else Status.WARNING
        example = first.shown(min(libraries or paths, key=len))
        message = f"{first} and {second} overwrite each other in {count(len(paths), 'file')}"
        message += f", such as {example}{_whose(first, second, paths)}"
        details = (family.why,) if family else ()
        yield Finding(status, "packages.overlap", message, remedy, (first.name, second.name), details)


def _disputed(installed: Sequence[Installed]) -> dict[tuple[Installed, Installed], list[str]]:
    owners: dict[str, list[Installed]] = defaultdict(list)
    for package in installed:
        for path, digest in package.files.items():
            if digest and not path.endswith(".pyc"):
                owners[path].append(package)
    disputed = defaultdict(list)
    for path, packages in owners.items():
        for first, second in combinations(packages, 2):
            if first.name != second.name and first.files[path] != second.files[path]:
                disputed[first, second].append(path)
    return disputed


def _stand_in(first: Installed, second: Installed, book: RecipeBook) -> bool:
    """Whether either would do for the other, so that whichever came last may well work."""
    family = book.family(first.name)
    pairs = ((first.name, second.name), (second.name, first.name))
    return bool(family and all(matches_any(family.stand_ins.get(one, ()), other) for one, other in pairs))


def _whose(first: Installed, second: Installed, paths: Sequence[str]) -> str:
    holders: set[str] = set()
    budget = _MOST_HASHED_BYTES
    for size, path in sorted((os.path.getsize(path), path) for path in paths if os.path.isfile(path)):
        if (budget := budget - size) < 0:
            break
        holders.update(package.name for package in (first, second) if has_digest(path, [package.files[path]]))
    if not holders:
        return ""
    return f"; those on disk are {'a mixture' if len(holders) > 1 else f'from {listing(holders)}'}"
