"""Wheels, unpacked once into the cache.

Large members are files of their own, so that environments can share them. Small ones are always copied into an
environment, so they lie end to end in one file: that halves the files made by a first sync, and spares inode quotas.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import json
import os
import re
import time
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache as memoised
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpulock.frozen import frozen
from gpulock.store.archives import DAMAGE, BadArchive, zip_members
from gpulock.store.cache import MOVE_HINT, Cache
from gpulock.store.disk import CHUNK, preallocate, require_space
from gpulock.store.inflate import member_chunks

WHEELS = "wheels-v1"
LARGE = 1 << 18
MAX_METADATA_BYTES = 64 << 20
_INDEX = "index.json"
_PACK = "small"
_RECORD_HASH = re.compile(r"sha256=[\w-]{43}")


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
        with self.pack.open("rb") as pack:
            pack.seek(member.place)
            return pack.read(member.size)

    def is_intact(self) -> bool:
        """Whether every member has the hash that the wheel's RECORD gives. It reads them all."""
        for member in self.members:
            is_large = member.size >= LARGE
            with (self.large_file(member) if is_large else self.pack).open("rb", buffering=0) as file:
                file.seek(0 if is_large else member.place)
                chunks = iter(partial(file.read, CHUNK), b"") if is_large else [file.read(member.size)]
                if record_digest(chunks) != member.digest:
                    return False
        return True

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
    folder = cache.root / WHEELS / sha256
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        wheel = UnpackedWheel(folder, index["dist-info"], list(map(Member._make, index["members"])))
        sizes = {wheel.large_file(member): member.size for member in wheel.members if member.size >= LARGE}
        sizes[wheel.pack] = sum(member.size for member in wheel.members if member.size < LARGE)
        for path, size in sizes.items():
            if ((status := path.stat()).st_size, status.st_mtime) != (size, index["mtime"]):
                return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):
        os.utime(folder)  # `cache prune` keeps what was used lately
    return wheel


def unpack_wheel(cache: Cache, archive: Path, sha256: str, name: str = "") -> UnpackedWheel:
    """`archive` must have been verified to have this hash. `name` is its file name, for errors."""
    if wheel := cached_wheel(cache, sha256):
        return wheel
    name = name or archive.name
    destination = cache.bucket(WHEELS) / sha256
    with cache.staging() as staging:
        try:
            wheel = _unpack(archive, name, staging / "wheel")
        except (*DAMAGE, csv.Error) as error:
            raise BadArchive(name, error) from error
        if destination.exists() and not cached_wheel(cache, sha256):
            cache.discard(destination)
        cache.publish(wheel.folder, destination)
    return UnpackedWheel(destination, wheel.dist_info, wheel.members)


def _unpack(archive: Path, name: str, folder: Path) -> UnpackedWheel:
    with zipfile.ZipFile(archive) as opened:
        infos = zip_members(opened, name, archive.stat().st_size)
    require_space(folder.parent.parent.parent, sum(info.file_size for info in infos.values()), MOVE_HINT)
    dist_info = _dist_info(infos, name)
    wheel = UnpackedWheel(folder, dist_info, _members(archive, infos, dist_info))
    folder.mkdir()
    large = {wheel.large_file(member): infos[member.path] for member in wheel.members if member.size >= LARGE}
    small = [infos[member.path] for member in wheel.members if member.size < LARGE]
    largest_first = sorted(large, key=lambda path: -large[path].file_size)
    tasks = [_workers().submit(_write, archive, [large[path]], path) for path in largest_first]
    try:
        _write(archive, small, wheel.pack)
        for task in tasks:
            task.result()
    finally:
        wait([task for task in tasks if not task.cancel()])
    mtime = int(time.time()) // 2 * 2 - 2  # earlier than any edit can be, and exact on every file system
    for path in (wheel.pack, *large):
        os.utime(path, (mtime, mtime))
    (folder / _INDEX).write_text(json.dumps({"dist-info": dist_info, "mtime": mtime, "members": wheel.members}))
    return wheel


def _dist_info(infos: dict[str, zipfile.ZipInfo], name: str) -> str:
    tops = {path.partition("/")[0] for path in infos}
    found = sorted(top for top in tops if top.endswith(".dist-info") and f"{top}/METADATA" in infos)
    if len(found) != 1:
        raise BadArchive(name, f"a wheel has one .dist-info folder with a METADATA file, and it has {len(found)}")
    for file in ("METADATA", "RECORD", "WHEEL", "entry_points.txt"):
        if (info := infos.get(f"{found[0]}/{file}")) and info.file_size > MAX_METADATA_BYTES:
            raise BadArchive(name, f"its {file} is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")
    return found[0]


def _members(archive: Path, infos: dict[str, zipfile.ZipInfo], dist_info: str) -> list[Member]:
    """The archive's hash covers every member, so the digests in its RECORD are taken over where they are usable."""
    members = []
    offset = 0
    with archive.open("rb") as file:
        record = b"".join(member_chunks(file, info)) if (info := infos.get(f"{dist_info}/RECORD")) else b""
        rows = csv.reader(record.decode(errors="replace").splitlines())
        declared = {(row[0], row[2]): row[1] for row in rows if len(row) == 3 and _RECORD_HASH.fullmatch(row[1])}
        for number, (path, info) in enumerate(infos.items()):
            size = info.file_size
            digest = declared.get((path, str(size))) or record_digest(member_chunks(file, info))
            executable = bool(info.external_attr >> 16 & 0o111)
            members.append(Member(path, size, digest, executable, number if size >= LARGE else offset))
            offset += size if size < LARGE else 0
    return members


def _write(archive: Path, infos: Sequence[zipfile.ZipInfo], path: Path) -> None:
    executable = len(infos) == 1 and infos[0].external_attr >> 16 & 0o111
    # Read-only, since an edit through a hard link would reach every environment. Windows couldn't delete such a file.
    mode = 0o666 if os.name == "nt" else 0o555 if executable else 0o444
    with (
        archive.open("rb", buffering=CHUNK // 4) as source,
        open(path, "xb", buffering=4 * CHUNK, opener=lambda path, flags: os.open(path, flags, mode)) as file,
    ):
        preallocate(file.fileno(), sum(info.file_size for info in infos))
        for info in infos:
            file.writelines(member_chunks(source, info))


def processors() -> int:
    """How many threads are worth running. A login node has many cores, and other users."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, 8)


@memoised
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(processors(), thread_name_prefix="inflate")
