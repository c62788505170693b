"""The cache's layout. Entries are made under a unique name and published by rename, so readers need no lock."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def from_environment(cls) -> Cache:
        if folder := os.environ.get("GPULOCK_CACHE_DIR"):
            return cls(Path(folder).absolute())
        from platformdirs import user_cache_path

        return cls(user_cache_path("gpulock", appauthor=False))

    def bucket(self, name: str) -> Path:
        """A folder for one kind of entry. Its name ends in a version, such as `listings-v1`."""
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def archive(self, sha256: str) -> Path:
        """Where the downloaded file with this hash is kept, once it has been verified."""
        return self.bucket("archives-v1") / sha256

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the cache's file system, removed afterwards."""
        folder = self.bucket("staging") / f"{os.getpid()}-{os.urandom(6).hex()}"
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def write(self, path: Path, data: bytes) -> None:
        with self.staging() as folder:
            (folder / "entry").write_bytes(data)
            (folder / "entry").replace(path)
