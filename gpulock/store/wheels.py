"""Wheels, unpacked once into the cache.

Large members are files of their own, so that environments can share them. Small ones are always copied into an
environment, so they lie end to end in one file: that halves the files made by a first sync, and spares inode quotas.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from gpulock.frozen import frozen
from gpulock.store.cache import Cache
from gpulock.store.disk import CHUNK

WHEELS = "wheels-v1"
LARGE = 1 << 18
_INDEX = "index.json"
_PACK = "small"


class Member(NamedTuple):
    path: str  # within the wheel
    size: int
    digest: str  # as RECORD writes it
    executable: bool
    place: int  # a small member's offset in the pack; a large member's file name


@frozen
class UnpackedWheel:
    folder: Path
    dist_info: str
    members: Sequence[Member]

    @property
    def pack(self) -> Path:
        return self.folder / _PACK

    def large_file(self, member: Member) -> Path:
        return self.folder / str(member.place)

    def read(self, member: Member) -> bytes:
        if member.size >= LARGE:
            return self.large_file(member).read_bytes()
        with self.pack.open("rb", buffering=0) as pack:
            pack.seek(member.place)
            return pack.read(member.size)

    def digest_of(self, member: Member) -> str:
        """From its bytes as they are now."""
        if member.size < LARGE:
            return record_digest([self.read(member)])
        with self.large_file(member).open("rb", buffering=0) as file:
            return record_digest(iter(partial(file.read, CHUNK), b""))

    def is_intact(self) -> bool:
        """Whether every member has the hash that the wheel's RECORD gives. It reads them all."""
        return all(self.digest_of(member) == member.digest for member in self.members)

    def metadata_file(self, name: str) -> bytes:
        """A file of the dist-info folder, such as METADATA; empty if there is none."""
        path = f"{self.dist_info}/{name}"
        return next((self.read(member) for member in reversed(self.members) if member.path == path), b"")


def record_digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")


def cached_wheel(cache: Cache, sha256: str) -> UnpackedWheel | None:
    """The entry, if it is there and no file of it has been changed, as through a hard link."""
    folder = f"{cache.root}/{WHEELS}/{sha256}"
    try:
        with open(f"{folder}/{_INDEX}", "rb", buffering=0) as file:
            index = json.loads(file.read())
        sizes: dict[object, int] = {place: size for _, size, _, _, place in index["members"] if size >= LARGE}
        members = _as_members(index["members"])
        sizes[_PACK] = sum(map(attrgetter("size"), members)) - sum(sizes.values())
        for name, size in sizes.items():
            if ((status := os.stat(f"{folder}/{name}")).st_size, status.st_mtime) != (size, index["mtime"]):
                return None
        wheel = UnpackedWheel(Path(folder), index["dist-info"], members)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):
        os.utime(folder)  # `cache prune` keeps what was used lately
    return wheel


def publish_wheel(cache: Cache, wheel: UnpackedWheel, sha256: str) -> UnpackedWheel:
    """Move a wheel that was unpacked in a staging folder into its place."""
    mtime = int(time.time()) // 2 * 2 - 2  # earlier than any edit can be, and exact on every file system
    for path in (wheel.pack, *(wheel.large_file(member) for member in wheel.members if member.size >= LARGE)):
        os.utime(path, (mtime, mtime))
    index = {"dist-info": wheel.dist_info, "mtime": mtime, "members": wheel.members}
    (wheel.folder / _INDEX).write_bytes(json.dumps(index, check_circular=False).encode())
    destination = cache.bucket(WHEELS) / sha256
    if destination.exists() and not cached_wheel(cache, sha256):
        cache.discard(destination)
    cache.publish(wheel.folder, destination)
    return UnpackedWheel(destination, wheel.dist_info, wheel.members)


def _as_members(rows: Iterable[Sequence[object]]) -> list[Member]:
    """`Member._make`, without a Python call for each of tens of thousands of rows."""
    return list(map(partial(tuple.__new__, Member), rows))
