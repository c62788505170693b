"""Metadata that is packed in an archive."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from packaging.utils import canonicalize_name

from gpulock.index.metadata import MAX_METADATA_BYTES, Fields, header_fields, parse_headers, too_large
from gpulock.index.model import UnusableMetadata
from gpulock.store.archives import DAMAGE
from gpulock.store.inflate import member_bytes
from gpulock.store.zips import read_directory

_DAMAGE = (*DAMAGE, OSError, RuntimeError, ValueError, OverflowError)


def wheel_fields(wheel: Path | IO[bytes], project: str) -> Fields:
    with reading_archive(), wheel.open("rb") if isinstance(wheel, Path) else nullcontext(wheel) as file:
        found = [
            entry
            for entry in read_directory(file, containing=b".dist-info/METADATA")
            if entry.name.endswith(".dist-info/METADATA") and entry.name.count("/") == 1
            if f"{canonicalize_name(entry.name.partition('/')[0])}-".startswith(f"{project}-")
        ]
        if len(found) != 1:
            raise UnusableMetadata(f"it has {'more than one' if found else 'no'} METADATA file for {project}")
        if found[0].size > MAX_METADATA_BYTES:
            raise too_large()
        return header_fields(parse_headers(member_bytes(file, found[0])), "wheel")


def read_limited(file: IO[bytes]) -> bytes:
    parts, size = [], 0
    while part := file.read(1 << 20):
        parts.append(part)
        if (size := size + len(part)) > MAX_METADATA_BYTES:
            raise too_large()
    return b"".join(parts)


@contextmanager
def reading_archive(*also: type[Exception]) -> Iterator[None]:
    """Turns the many ways in which the standard library rejects a damaged archive into one."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *also)
    try:
        yield
    except damage as error:
        raise UnusableMetadata(f"it is not a readable archive ({error})") from error
