"""Decompress bzip2 on every core. Old cuDNN packages come no other way, and take minutes on one.

A stream is a run of independent blocks that start at any bit. Each is cut out and made a stream of its own.
"""

from __future__ import annotations

import bz2
import mmap
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from gpulock.store.archives import BadArchive, check_limits
from gpulock.store.disk import processors

_BLOCK_MARK, _END_MARK = 0x314159265359, 0x177245385090
_MARK_BITS, _CHECKSUM_BITS = 48, 32
_WINDOW = 8 << 20


class _NotABlock(Exception):
    """The data is damaged, or holds the bits of a mark by chance."""


def decompress(archive: Path, name: str, destination: Path) -> None:
    try:
        _in_parallel(archive, name, destination)
    except _NotABlock:
        try:
            with bz2.open(archive) as source, destination.open("wb") as file:
                shutil.copyfileobj(source, file)
        except (EOFError, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise BadArchive(name, error) from None


def _in_parallel(archive: Path, name: str, destination: Path) -> None:
    if not (size := archive.stat().st_size):
        raise _NotABlock
    with (
        archive.open("rb") as source,
        mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as data,
        destination.open("wb") as file,
        ThreadPoolExecutor(processors()) as pool,
    ):
        pending: deque[Future[bytes]] = deque()
        mark = None
        for (start, first), (end, mark) in pairwise(_marks(data)):  # noqa: B007 (the last mark is checked below)
            if first == _BLOCK_MARK:
                pending.append(pool.submit(_block, data, start, end))
            if len(pending) > 2 * processors():
                file.write(pending.popleft().result())
                check_limits(name, size, file.tell(), 0)
        file.writelines(block.result() for block in pending)
        if mark != _END_MARK or data[:3] != b"BZh":
            raise _NotABlock


def _marks(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    """The position, in bits, and the value of each mark."""
    for window in range(0, len(data), _WINDOW):
        found = []
        for mark in (_BLOCK_MARK, _END_MARK):
            for shift in range(8):
                whole_bytes = (mark << (8 - shift)).to_bytes(7, "big")[1:6]
                at = window
                while (at := data.find(whole_bytes, at + 1, window + _WINDOW + len(whole_bytes))) >= 0:
                    start = (at - 1) * 8 + shift
                    if _bits(data, start, start + _MARK_BITS) == mark:
                        found.append((start, mark))
        yield from sorted(found)


def _bits(data: mmap.mmap, start: int, end: int) -> int:
    number = int.from_bytes(data[start // 8 : (end + 7) // 8], "big")
    return number >> (-end % 8) & ((1 << (end - start)) - 1)


def _block(data: mmap.mmap, start: int, end: int) -> bytes:
    checksum = _bits(data, start + _MARK_BITS, start + _MARK_BITS + _CHECKSUM_BITS)  # a lone block's is the stream's
    stream = (_bits(data, start, end) << _MARK_BITS | _END_MARK) << _CHECKSUM_BITS | checksum
    length = end - start + _MARK_BITS + _CHECKSUM_BITS
    try:
        return bz2.decompress(b"BZh9" + (stream << (-length % 8)).to_bytes((length + 7) // 8, "big"))
    except (OSError, ValueError):
        raise _NotABlock from None
