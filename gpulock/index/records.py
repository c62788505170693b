"""What the client remembers: in memory for one run, and as small checked records in the cache."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from gpulock.errors import GpulockError
from gpulock.store.cache import Cache
from gpulock.store.fastzlib import zlib

T = TypeVar("T")


class Once(Generic[T]):
    """Results by key, each computed by the first thread that asks while the others wait. Failures are kept too."""

    def __init__(self) -> None:
        self._results: dict[Hashable, T] = {}
        self._failures: dict[Hashable, GpulockError] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            with self._locks.setdefault(key, threading.Lock()):
                if key in self._failures:
                    raise self._failures[key]
                if key not in self._results:
                    try:
                        self._results[key] = compute()
                    except GpulockError as error:
                        self._failures[key] = error
                        raise
        return self._results[key]


class Records:
    """JSON values in one bucket of the cache, each perhaps followed by bytes. A damaged record counts as absent."""

    def __init__(self, cache: Cache, bucket: str) -> None:
        self.cache = cache
        self.bucket = bucket

    def read(self, key: str) -> Any:
        return self.read_with_bytes(key)[0]

    def read_with_bytes(self, key: str) -> tuple[Any, bytes | memoryview]:
        try:
            with open(f"{self.cache.root}/{self.bucket}/{digest(key)}", "rb", buffering=0) as file:
                data = file.read()
        except OSError:
            return None, b""
        if len(data) <= 8 or data[:8] != _checksum(memoryview(data)[8:]):
            return None, b""
        end = data.find(b"\n") % (len(data) + 1)
        return json.loads(data[8:end]), memoryview(data)[end + 1 :]

    def write(self, key: str, value: object, rest: bytes | memoryview = b"") -> None:
        head = json.dumps(value, separators=(",", ":"), check_circular=False).encode() + b"\n"
        self.cache.write(self.cache.bucket(self.bucket) / digest(key), _checksum(head, rest) + head, rest)


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:40]


def _checksum(head: bytes | memoryview, rest: bytes | memoryview = b"") -> bytes:
    return b"%08x" % zlib.crc32(rest, zlib.crc32(head))
