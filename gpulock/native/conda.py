"""One conda package: unpacked once into the cache, then placed in any prefix. Its scripts are never run."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from pathlib import Path

from gpulock.errors import GpulockError
from gpulock.frozen import frozen
from gpulock.lockfile.model import LockedFile
from gpulock.native import bzip2
from gpulock.native.trees import entries_under, place_entry, vacant
from gpulock.probe.commands import ask, text_of
from gpulock.store.archives import BadArchive, extract
from gpulock.store.cache import Cache
from gpulock.store.placing import Placer, write_new

CONDA_PACKAGES = "conda-packages-v1"


@frozen
class _Placeholder:
    """The prefix that the package was built in, as a file of it spells it."""

    text: bytes
    is_binary: bool


def unpacked_folder(cache: Cache, file: LockedFile) -> Path:
    return cache.root / CONDA_PACKAGES / file.sha256


def unpack(cache: Cache, file: LockedFile, archive: Path) -> None:
    name = file.name.rpartition("/")[2]
    with cache.staging() as staging:
        if name.endswith(".tar.bz2"):
            bzip2.decompress(archive, name, staging / "package.tar")
            extract(staging / "package.tar", name, staging / "tree")
        else:
            _extract_conda(archive, name, staging)
        cache.publish(staging / "tree", cache.bucket(CONDA_PACKAGES) / file.sha256)


def _extract_conda(archive: Path, name: str, staging: Path) -> None:
    from rattler.exceptions import ExtractError, IoError
    from rattler.package_streaming import extract as extract_package

    try:
        os.link(archive, named := staging / "package.conda")  # the format is told by the file's name
    except OSError:
        shutil.copyfile(archive, named := staging / "package.conda")
    try:
        extract_package(named, staging / "tree")
    except (ExtractError, IoError, OSError) as error:
        raise BadArchive(name, error) from None


def place(package: Path, name: str, staged: Path, prefix: Path, placer: Placer) -> None:
    """Put an unpacked package's files in `staged`, made to work once that folder is renamed to `prefix`."""
    placeholders = _placeholders(package, name)
    for relative, source in entries_under(package):
        if relative.startswith("info/"):
            continue
        destination = vacant(staged, relative, name)
        if relative not in placeholders or source.is_symlink():
            place_entry(source, destination, placer)
            continue
        placeholder, original = placeholders[relative], source.read_bytes()
        content = _relocated(original, placeholder, prefix)
        write_new(str(destination), content, bool(source.stat().st_mode & 0o100))
        if sys.platform == "darwin" and placeholder.is_binary and content != original:
            ask(["/usr/bin/codesign", "--force", "--sign", "-", destination], os.environ)  # or macOS kills it


def _placeholders(package: Path, name: str) -> dict[str, _Placeholder]:
    try:
        return {
            row["_path"]: _Placeholder(row["prefix_placeholder"].encode(), row.get("file_mode") == "binary")
            for row in json.loads(text_of(package / "info" / "paths.json"))["paths"]
            # Windows programs find their files relative to themselves.
            if row.get("prefix_placeholder") and not (name.startswith("win-") and row.get("file_mode") == "binary")
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadArchive(name, "its info/paths.json is missing or malformed") from None


def _relocated(content: bytes, placeholder: _Placeholder, prefix: Path) -> bytes:
    if not placeholder.is_binary:
        return content.replace(placeholder.text, os.fsencode(prefix.as_posix()))
    if len(new := os.fsencode(prefix)) > len(placeholder.text):
        message = f"{prefix} is too long a path for conda packages, which allow {len(placeholder.text)} bytes"
        raise GpulockError(
            message, hints=["set GPULOCK_CACHE_DIR, or for interpreters XDG_DATA_HOME, to a shorter one"]
        )
    # Nothing in a binary may move, so each C string is padded to its old length.
    strings = re.compile(re.escape(placeholder.text) + rb"[^\0]*")
    return strings.sub(lambda found: found[0].replace(placeholder.text, new).ljust(len(found[0]), b"\0"), content)
