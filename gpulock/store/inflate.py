"""Reading zip members fast and in bounded memory, each checked against the size and CRC that the directory gives."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Iterator
from typing import IO

from gpulock.store.disk import CHUNK
from gpulock.store.fastzlib import zlib
from gpulock.store.zips import DEFLATED, STORED, Entry

_HEADER = struct.Struct("<4s22xHH")
# Small enough to stay in the processor's cache, and for the allocator to reuse its memory without page faults.
_READ_AT_ONCE, _MOST_AT_ONCE = CHUNK // 4, CHUNK


class Inflater:
    """One member's content, from its stored or deflated bytes in pieces of any size."""

    def __init__(self, method: int) -> None:
        self._stream = zlib.decompressobj(-15) if method == DEFLATED else None

    def chunks(self, data: bytes | memoryview) -> Iterator[bytes]:
        """Raises zlib.error."""
        if (stream := self._stream) is None:
            yield bytes(data)
            return
        while not stream.eof and (chunk := stream.decompress(data, _MOST_AT_ONCE)):
            yield chunk
            data = stream.unconsumed_tail
            if not data and len(chunk) < _MOST_AT_ONCE:
                break


def member_bytes(file: IO[bytes], entry: Entry) -> bytes:
    if entry.method != DEFLATED or entry.packed_size > CHUNK or entry.size > CHUNK:
        return b"".join(member_chunks(file, entry))
    _seek_to_data(file, entry)
    try:
        content = zlib.decompressobj(-15).decompress(file.read(entry.packed_size), entry.size + 1)
    except zlib.error as error:
        raise zipfile.BadZipFile(f"`{entry.name}` is damaged") from error
    check_content(entry, len(content), zlib.crc32(content))
    return content


def member_chunks(file: IO[bytes], entry: Entry) -> Iterator[bytes]:
    size = crc = 0
    try:
        for chunk in _decompressed(file, entry):
            size += len(chunk)
            if size > entry.size:
                break
            crc = zlib.crc32(chunk, crc)
            yield chunk
    except zlib.error as error:
        raise zipfile.BadZipFile(f"`{entry.name}` is damaged") from error
    check_content(entry, size, crc)


def check_content(entry: Entry, size: int, crc: int) -> None:
    if size != entry.size or crc != entry.crc:
        raise zipfile.BadZipFile(f"`{entry.name}` is not what the archive's directory says")


def check_header(entry: Entry, agrees: bool) -> None:
    """A tool that reads the headers in turn must see the same files as one that reads the directory."""
    if not agrees:
        raise zipfile.BadZipFile(f"the header of `{entry.name}` disagrees with the archive's directory")


def _decompressed(file: IO[bytes], entry: Entry) -> Iterator[bytes]:
    _seek_to_data(file, entry)
    if entry.method not in (STORED, DEFLATED):
        yield from _by_zipfile(file, entry)
        return
    inflater, left = Inflater(entry.method), entry.packed_size
    while left and (data := file.read(min(left, _READ_AT_ONCE))):
        left -= len(data)
        yield from inflater.chunks(data)


def _by_zipfile(file: IO[bytes], entry: Entry) -> Iterator[bytes]:
    """For bzip2 and LZMA, which hardly any wheel uses."""
    info = zipfile.ZipInfo(entry.name)
    info.compress_type, info.compress_size, info.file_size = entry.method, entry.packed_size, entry.size
    info.CRC = entry.crc
    with zipfile.ZipExtFile(file, "r", info) as content:
        yield from iter(lambda: content.read(CHUNK), b"")


def _seek_to_data(file: IO[bytes], entry: Entry) -> None:
    name = entry.raw_name
    file.seek(entry.offset)
    header = file.read(_HEADER.size + len(name))
    check_header(entry, len(header) == _HEADER.size + len(name) and header.endswith(name))
    mark, name_size, extra_size = _HEADER.unpack_from(header)
    check_header(entry, mark == b"PK\3\4" and name_size == len(name))
    if extra_size:
        file.read(extra_size)
