"""A zip file's directory. zipfile reads one several times slower, and a stack has tens of thousands of rows."""

from __future__ import annotations

import os
import struct
from typing import IO, NamedTuple
from zipfile import BadZipFile

STORED, DEFLATED = 0, 8
ENCRYPTED, SIZES_FOLLOW, _UTF8_NAME = 0x1, 0x8, 0x800  # flags

_END = struct.Struct("<12xLLH")
_LOCATOR_SIZE = 20
_WIDE_END = struct.Struct("<4s36xQQ")
_ROW = struct.Struct("<4s4xHH4xLLLHHH4xLL")
_LONGEST_COMMENT = 0xFFFF
_SEE_WIDE = 0xFFFFFFFF  # in place of a number that the zip64 field gives
_WIDE_FIELD = 1
_MAX_DIRECTORY_BYTES = 128 << 20


class Entry(NamedTuple):
    offset: int  # of its header
    name: str
    raw_name: bytes
    flags: int
    method: int
    crc: int
    packed_size: int
    size: int
    mode: int


def read_directory(file: IO[bytes], containing: bytes = b"") -> list[Entry]:
    """The entries whose names hold `containing`, in the directory's order."""
    start, size, shift = _find_directory(file)
    file.seek(start)
    data = file.read(size)
    entries, place = [], 0
    read_row, new = _ROW.unpack_from, tuple.__new__
    try:
        while place < size:
            mark, flags, method, crc, packed, whole, name_size, extra, comment, mode, offset = read_row(data, place)
            if mark != b"PK\1\2":
                raise BadZipFile("its directory is damaged")
            name_end = place + _ROW.size + name_size
            raw = data[name_end - name_size : name_end]
            place = name_end + extra + comment
            if containing in raw:
                if _SEE_WIDE in (whole, packed, offset):
                    whole, packed, offset = widened(data[name_end : name_end + extra], whole, packed, offset)
                if offset > start:
                    raise BadZipFile("its directory is damaged")
                name = raw.decode("utf-8" if flags & _UTF8_NAME or raw.isascii() else "cp437")
                entries.append(new(Entry, (offset + shift, name, raw, flags, method, crc, packed, whole, mode >> 16)))
    except struct.error:
        raise BadZipFile("its directory is damaged") from None
    return entries


def widened(extra: bytes, *numbers: int) -> list[int]:
    """The numbers, with those that are too large for their places taken from the extra fields. Raises struct.error."""
    kind, size = struct.unpack_from("<HH", extra)
    while kind != _WIDE_FIELD:
        extra = extra[4 + size :]
        kind, size = struct.unpack_from("<HH", extra)
    wide = iter(struct.unpack_from(f"<{numbers.count(_SEE_WIDE)}Q", extra[4 : 4 + size]))
    return [next(wide) if number == _SEE_WIDE else number for number in numbers]


def _find_directory(file: IO[bytes]) -> tuple[int, int, int]:
    """Its start and size, and how many bytes were put before the archive since it was written."""
    length = file.seek(0, os.SEEK_END)
    wide_size = _WIDE_END.size + _LOCATOR_SIZE
    tail_start = file.seek(max(0, length - _LONGEST_COMMENT - _END.size - wide_size))
    tail = file.read(length - tail_start)
    end = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
    if end < 0:
        raise BadZipFile("it is not a zip file")
    size, stated_start, _ = _END.unpack_from(tail, end)
    if end >= wide_size and tail.startswith(b"PK\6\7", end - _LOCATOR_SIZE):
        end -= wide_size
        mark, size, stated_start = _WIDE_END.unpack_from(tail, end)
        if mark != b"PK\6\6":
            raise BadZipFile("its directory is damaged")
    if size > _MAX_DIRECTORY_BYTES:
        raise BadZipFile(f"its directory is larger than the limit of {_MAX_DIRECTORY_BYTES >> 20} MiB")
    if (start := tail_start + end - size) < stated_start:
        raise BadZipFile("its directory is damaged")
    return start, size, start - stated_start
