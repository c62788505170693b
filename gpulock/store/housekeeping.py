"""Measuring and emptying the cache. No environment points into it, so nothing here can break one."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpulock.store.cache import ARCHIVES, LOCKS, STAGING, Cache
from gpulock.store.disk import remove_tree
from gpulock.store.wheels import WHEELS

UNUSED_DAYS = 30
_DAY = 24 * 60 * 60
# GPULOCK_CACHE_DIR may name a folder that holds other things, so only these are ever counted or removed.
_BUCKET = re.compile(
    r"(archives|wheels|built|build-logs|listings|metadata|files|git|checkouts|native|conda-packages|conda-repodata"
    r"|virtualenvs)-v\d+"
)
_STAGED = re.compile(r"\d+-[0-9a-f]{12,}")


def size(cache: Cache) -> int:
    """In bytes. A file with several names in the cache counts once."""
    sizes = {}
    for top in (*_buckets(cache), *_staged(cache)):
        for folder, _, names in os.walk(top) if top.is_dir() else [(str(top.parent), [], [top.name])]:
            for name in names:
                with suppress(OSError):
                    status = os.lstat(os.path.join(folder, name))
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def clean(cache: Cache) -> None:
    """Remove every entry. Work that another process began today is left to finish."""
    for bucket in _buckets(cache):
        for entry in _children(bucket):
            cache.discard(entry)
    _remove_leftovers(cache)


def prune(cache: Cache) -> None:
    """Remove what has long been unused, and the archives of wheels that are there unpacked."""
    for bucket in _buckets(cache):
        for entry in _children(bucket):
            is_unpacked = bucket.name == ARCHIVES and (cache.root / WHEELS / entry.name).exists()
            if is_unpacked or _days_unused(entry) > UNUSED_DAYS:
                cache.discard(entry)
    _remove_leftovers(cache)


def _remove_leftovers(cache: Cache) -> None:
    cache.sweep()
    for entry in _staged(cache):
        if _days_unused(entry, is_staged=True) > 1:
            remove_tree(entry)
    for lock in _children(cache.root / LOCKS):
        if re.fullmatch(r"(\w+-)?[0-9a-f]{16,}", lock.name) and _days_unused(lock) > UNUSED_DAYS:
            lock.unlink(missing_ok=True)


def _buckets(cache: Cache) -> list[Path]:
    return [folder for folder in _children(cache.root) if _BUCKET.fullmatch(folder.name)]


def _staged(cache: Cache) -> Iterator[Path]:
    return (folder for folder in _children(cache.root / STAGING) if _STAGED.fullmatch(folder.name))


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _days_unused(entry: Path, is_staged: bool = False) -> float:
    try:
        status = entry.lstat()
    except FileNotFoundError:
        return 0
    may_be_link = is_staged and stat.S_ISREG(status.st_mode)  # a hard link has its original's mtime
    return (time.time() - (status.st_ctime if may_be_link else status.st_mtime)) / _DAY
