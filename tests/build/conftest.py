import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpulock.build.builder import Builder
from gpulock.hardware.machine import Machine
from gpulock.lockfile.model import Build, LockedFile, LockedTarget, Package
from gpulock.store.disk import sha256_of
from tests.support.packages import Release, sdist_bytes, wheel_bytes
from tests.support.reports import Reports


class Workshop:
    """Locked packages made by hand, and builders for them."""

    def __init__(self, folder, cache):
        self.folder, self.cache, self.reports = folder, cache, Reports()
        self.target = LockedTarget("here", Machine(), "", "{}.{}".format(*sys.version_info), "cpu")
        self.archives = {}

    def wheel(self, name, version="1.0", **release):
        release = Release(name, version, **release)
        return Package(name, version, self.file(f"{release.stem}-py3-none-any.whl", wheel_bytes(release)))

    def source(self, script="", name="demo", sdist_files=None, **build):
        """`script` runs before the backend zips the folder `wheel`."""
        release = Release(name, "1.0", sdist_files={"before_build.py": script, **(sdist_files or {})})
        return Package(name, "1.0", self.file(f"{release.stem}.tar.gz", sdist_bytes(release)), build=Build(**build))

    def file(self, name, content):
        (path := self.folder / f"archive-{len(self.archives)}").write_bytes(content)
        file = LockedFile("default", name, len(content), sha256_of(path))
        self.archives.setdefault(file, path)
        self.archives[path] = path
        return file

    def builder(self, interpreter=Path(sys.executable), prebuilt=(), **target):
        def fetch(package):
            return self.archives[package.file] if package.file else self.folder / package.source.location

        target = replace(self.target, **target)
        return Builder(target, interpreter, fetch, self.folder.joinpath, self.cache, self.reports, prebuilt)


@pytest.fixture
def workshop(tmp_path, cache):
    return Workshop(tmp_path, cache)
