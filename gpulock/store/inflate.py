"""Reading zip members fast and in bounded memory. zipfile finds them; its reader is several times slower."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from gpulock.store.disk import CHUNK
from gpulock.store.fastzlib import zlib

_HEADER = struct.Struct("<4s22xHH")
_UTF8_NAME = 0x800
# Small enough to stay in the processor's cache, and for the allocator to reuse its memory without page faults.
_READ_AT_ONCE, _MOST_AT_ONCE = CHUNK // 4, CHUNK


def member_chunks(file: BinaryIO, info: zipfile.ZipInfo) -> Iterator[bytes]:
    """The member's content, checked against the size and CRC that the archive's directory gives."""
    size = crc = 0
    try:
        for chunk in _decompressed(file, info):
            size += len(chunk)
            if size > info.file_size:
                break
            crc = zlib.crc32(chunk, crc)
            yield chunk
    except (zlib.error, struct.error) as error:
        raise zipfile.BadZipFile(f"`{info.filename}` is damaged") from error
    if (size, crc) != (info.file_size, info.CRC):
        raise zipfile.BadZipFile(f"`{info.filename}` is not what the archive's directory says")


def _decompressed(file: BinaryIO, info: zipfile.ZipInfo) -> Iterator[bytes]:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(file) as archive, archive.open(info) as content:
            yield from iter(lambda: content.read(CHUNK), b"")
        return
    _seek_to_data(file, info)
    inflater = zlib.decompressobj(-15) if info.compress_type == zipfile.ZIP_DEFLATED else None
    left = info.compress_size
    while left and (data := file.read(min(left, _READ_AT_ONCE))):
        left -= len(data)
        if inflater is None:
            yield data
            continue
        while chunk := inflater.decompress(data, _MOST_AT_ONCE):
            yield chunk
            data = inflater.unconsumed_tail
            if inflater.eof or (not data and len(chunk) < _MOST_AT_ONCE):
                break


def _seek_to_data(file: BinaryIO, info: zipfile.ZipInfo) -> None:
    file.seek(info.header_offset)
    signature, name_size, extra_size = _HEADER.unpack(file.read(_HEADER.size))
    name = file.read(name_size + extra_size)[:name_size]
    # A tool that reads the headers in turn must see the same files as one that reads the directory.
    if signature != b"PK\3\4" or name != info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437"):
        raise zipfile.BadZipFile(f"the header of `{info.filename}` disagrees with the archive's directory")
