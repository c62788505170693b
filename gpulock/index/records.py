"""What the client remembers: in memory for one run, and as small checked records in the cache."""

from __future__ import annotations

import hashlib
import json
import threading
import zlib
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from gpulock.errors import GpulockError
from gpulock.store.cache import Cache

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
    """JSON values in one bucket of the cache. A damaged record counts as absent."""

    def __init__(self, cache: Cache, bucket: str) -> None:
        self.cache = cache
        self.bucket = bucket

    def read(self, key: str) -> Any:
        try:
            data = (self.cache.root / self.bucket / digest(key)).read_bytes()
        except OSError:
            return None
        payload = data[8:]
        return json.loads(payload) if payload and data[:8] == _checksum(payload) else None

    def write(self, key: str, value: object) -> None:
        payload = json.dumps(value, separators=(",", ":"), check_circular=False).encode()
        self.cache.write(self.cache.bucket(self.bucket) / digest(key), _checksum(payload) + payload)


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:40]


def _checksum(payload: bytes) -> bytes:
    return b"%08x" % zlib.crc32(payload)
