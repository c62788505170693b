"""Unpacking a wheel into the cache, its large members side by side."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache as memoised
from pathlib import Path
from typing import IO

from gpulock.store.archives import DAMAGE, BadArchive, zip_members
from gpulock.store.arrival import EarlyMember
from gpulock.store.cache import MOVE_HINT, Cache
from gpulock.store.disk import CHUNK, create_shared, processors, require_space
from gpulock.store.inflate import check_content, check_header, member_bytes, member_chunks
from gpulock.store.wheels import LARGE, Member, UnpackedWheel, cached_wheel, publish_wheel
from gpulock.store.zips import Entry

MAX_METADATA_BYTES = 64 << 20
_RECORD_HASH = re.compile(r"sha256=[\w-]{43}")


def unpack_wheel(
    cache: Cache, archive: Path, sha256: str, name: str = "", early: Mapping[int, EarlyMember] | None = None
) -> UnpackedWheel:
    """`archive` must have been verified to have this hash. `name` is its file name, for errors.

    `early` are the members that were inflated as it arrived, which it lacks.
    """
    if wheel := cached_wheel(cache, sha256):
        return wheel
    name, early = name or archive.name, early or {}
    with cache.staging() as staging, archive.open("rb", buffering=CHUNK) as file:
        try:
            entries = zip_members(file, name)
            wheel = _laid_out(staging, entries, name)
            to_write = sum(entry.size for entry in entries.values() if entry.offset not in early)
            require_space(cache.root, to_write, MOVE_HINT)
            _write_members(wheel, archive, file, [*entries.values()], early)
            return publish_wheel(cache, _with_digests(wheel), sha256)
        except (*DAMAGE, csv.Error) as error:
            raise BadArchive(name, error) from error


def _laid_out(folder: Path, entries: dict[str, Entry], name: str) -> UnpackedWheel:
    """Where each member goes. Their digests come later."""
    members, offset = [], 0
    for number, (path, entry) in enumerate(entries.items()):
        is_large = entry.size >= LARGE
        members.append(Member(path, entry.size, "", entry.mode & 0o111 != 0, number if is_large else offset))
        offset += 0 if is_large else entry.size
    return UnpackedWheel(folder, _dist_info(entries, name), members)


def _dist_info(entries: dict[str, Entry], name: str) -> str:
    found = [path.partition("/")[0] for path in entries if path.endswith(".dist-info/METADATA") if path.count("/") == 1]
    if len(found) != 1:
        raise BadArchive(name, f"a wheel has one .dist-info folder with a METADATA file, and it has {len(found)}")
    for file in ("METADATA", "RECORD", "WHEEL", "entry_points.txt"):
        if (entry := entries.get(f"{found[0]}/{file}")) and entry.size > MAX_METADATA_BYTES:
            raise BadArchive(name, f"its {file} is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")
    return found[0]


def _write_members(
    wheel: UnpackedWheel, archive: Path, file: IO[bytes], entries: Sequence[Entry], early: Mapping[int, EarlyMember]
) -> None:
    large = [(member, entry) for member, entry in zip(wheel.members, entries, strict=True) if member.size >= LARGE]
    small = [entry for entry in entries if entry.size < LARGE]
    tasks = []
    try:
        for member, entry in sorted(large, key=lambda pair: -pair[0].size):
            if entry.offset in early:
                _adopt(early[entry.offset], entry, wheel.large_file(member), member.executable)
            else:
                tasks.append(_workers().submit(_inflate, archive, entry, wheel.large_file(member), member.executable))
        with create_shared(wheel.pack, sum(entry.size for entry in small), executable=False) as pack:
            for entry in small:
                pack.write(member_bytes(file, entry))
        for task in tasks:
            task.result()
    finally:
        wait([task for task in tasks if not task.cancel()])


def _inflate(archive: Path, entry: Entry, path: Path, executable: bool) -> None:
    with archive.open("rb") as source, create_shared(path, entry.size, executable) as file:
        file.writelines(member_chunks(source, entry))


def _adopt(member: EarlyMember, entry: Entry, path: Path, executable: bool) -> None:
    check_header(entry, member.header == (entry.raw_name, entry.method, entry.packed_size) and member.path.exists())
    check_content(entry, member.size, member.crc)
    member.path.rename(path)
    if executable and os.name != "nt":
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2)


def _with_digests(wheel: UnpackedWheel) -> UnpackedWheel:
    """The archive's hash covers every member, so the digests in its RECORD are taken over where they are usable."""
    rows = csv.reader(wheel.metadata_file("RECORD").decode(errors="replace").splitlines())
    declared = {(row[0], row[2]): row[1] for row in rows if len(row) == 3 and _RECORD_HASH.fullmatch(row[1])}
    members = []
    for member in wheel.members:
        path, size, _, executable, place = member
        digest = declared.get((path, str(size))) or wheel.digest_of(member)
        members.append(Member(path, size, digest, executable, place))
    return UnpackedWheel(wheel.folder, wheel.dist_info, members)


@memoised
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(processors(), thread_name_prefix="inflate")
