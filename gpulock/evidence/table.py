"""The shipped table of measurements, and of torch's exports. scripts/extend_table.py writes it.

It is a zip file with one member for each project, so that only those asked for are inflated. Files are known by their
hashes: a wheel of the same name from another index, or built at home, is not taken for the one that was measured.
"""

from __future__ import annotations

import sys
import zipfile
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gpulock.base.lazy import Once
from gpulock.base.values import replace
from gpulock.compat.measurement import Measurement
from gpulock.compat.torch_symbols import Build, TorchExports
from gpulock.store.zips import Entry, member_bytes, read_directory

SHIPPED = Path(__file__).with_suffix(".zip")
_HASH_BYTES = 5  # a project has a few thousand files at most
_EXPORTS = "torch-exports/"
_SYMBOL_FIELDS = ("torch_symbols", "nvidia_symbols", "nvidia_exports")


class Row(Struct, frozen=True):
    file: str
    hashes: tuple[bytes, ...]  # as `short_hash` gives them: that of the file itself, then its siblings'
    measurement: Measurement


def short_hash(sha256: str) -> bytes:
    return bytes.fromhex(sha256[: 2 * _HASH_BYTES])


class _Project(msgspec.Struct, array_like=True, dict=True):
    """Releases repeat each other's symbols, so each stands once in `symbols`, and a set of them is a bit mask."""

    symbols: str = ""
    files: list[str] = []
    hashes: list[bytes] = []  # for each file, those of its Row run together
    measurements: list[msgspec.Raw] = []

    @cached_property
    def _symbols(self) -> list[str]:
        return self.symbols.split()

    def unmasked(self, mask: bytes) -> list[str]:
        return list(compress(self._symbols, f"{int.from_bytes(mask, 'little'):b}"[::-1].encode().replace(b"0", b"\0")))


class _Exports(msgspec.Struct, array_like=True, dict=True):
    """All releases on one platform. Most symbols share their set of releases with many others."""

    releases: dict[str, bool] = {}  # with `has_cuda`
    digests: bytes = b""  # sorted, four bytes each
    set_indexes: bytes = b""  # for each digest, two bytes
    sets: list[bytes] = []  # bit masks of releases

    @cached_property
    def columns(self) -> tuple[array[int], array[int], list[int]]:
        masks = [int.from_bytes(each, "little") for each in self.sets]
        return _little_endian("I", self.digests), _little_endian("H", self.set_indexes), masks


class Table:
    def __init__(self, path: Path = SHIPPED) -> None:
        self._path = path
        self._projects: Once[_Project] = Once()
        self._exports: Once[_Exports] = Once()
        self._rows: Once[Row] = Once()

    @cached_property
    def _members(self) -> dict[str, Entry]:
        if not self._path.exists():
            return {}
        with self._path.open("rb") as file:
            return {entry.name: entry for entry in read_directory(file)}

    @property
    def projects(self) -> list[str]:
        return [name for name in self._members if not name.startswith(_EXPORTS)]

    def __contains__(self, project: str) -> bool:
        return project in self._members

    def find(self, project: str, sha256: str) -> Measurement | None:
        if project not in self:
            return None
        wanted = short_hash(sha256)
        for index, hashes in enumerate(self._project(project).hashes):
            if wanted in hashes and wanted in (row := self._row(project, index)).hashes:
                if wanted == row.hashes[0]:
                    return row.measurement
                return replace(row.measurement, of_sibling=True, extension_suffixes=frozenset())
        return None

    def rows(self, project: str) -> list[Row]:
        return [self._row(project, index) for index in range(len(self._project(project).files))]

    def torch_releases(self, platform: str) -> Collection[str]:
        return self._exports_on(platform).releases

    def torch_exports(self, platform: str, release: str) -> TorchExports | None:
        exports = self._exports_on(platform)
        if release not in exports.releases:
            return None
        digests, set_indexes, masks = exports.columns
        bit = 1 << list(exports.releases).index(release)

        def defines(digest: int) -> bool:
            index = bisect_left(digests, digest)
            return index < len(digests) and digests[index] == digest and bool(masks[set_indexes[index]] & bit)

        return TorchExports(defines, exports.releases[release])

    def torch_builds(self) -> Iterator[tuple[tuple[str, str], Build]]:
        """By platform and release."""
        for platform in (name.removeprefix(_EXPORTS) for name in self._members if name.startswith(_EXPORTS)):
            exports = self._exports_on(platform)
            digests, set_indexes, masks = exports.columns
            for bit, (release, has_cuda) in enumerate(exports.releases.items()):
                own = frozenset(compress(digests, (masks[index] >> bit & 1 for index in set_indexes)))
                yield (platform, release), Build(own, has_cuda)

    def _project(self, name: str) -> _Project:
        def load() -> _Project:
            data = self._read(name)
            return msgspec.msgpack.decode(data, type=_Project) if data else _Project()

        return self._projects.get(name, load)

    def _exports_on(self, platform: str) -> _Exports:
        def load() -> _Exports:
            data = self._read(_EXPORTS + platform)
            return msgspec.msgpack.decode(data, type=_Exports) if data else _Exports()

        return self._exports.get(platform, load)

    def _row(self, name: str, index: int) -> Row:
        def decode() -> Row:
            project = self._project(name)
            hashes = project.hashes[index]
            fields = _with_symbols(msgspec.msgpack.decode(project.measurements[index]), project.unmasked)
            split = tuple(hashes[start : start + _HASH_BYTES] for start in range(0, len(hashes), _HASH_BYTES))
            return Row(project.files[index], split, msgspec.convert(fields, Measurement))

        return self._rows.get((name, index), decode)

    def _read(self, member: str) -> bytes:
        if member not in self._members:
            return b""
        with self._path.open("rb") as file:
            return member_bytes(file, self._members[member])


@cache
def shipped() -> Table:
    return Table()


def write_table(path: Path, rows: Mapping[str, Sequence[Row]], builds: Mapping[tuple[str, str], Build]) -> None:
    """The same content gives the same bytes. `builds` are by platform and release."""
    with zipfile.ZipFile(staged := path.with_suffix(".new"), "w") as archive:
        for name in sorted(rows):
            project = _encode_project(sorted(rows[name], key=lambda row: row.file))
            archive.writestr(zipfile.ZipInfo(name), msgspec.msgpack.encode(project), zipfile.ZIP_DEFLATED)
        for platform in sorted({platform for platform, _ in builds}):
            exports = _encode_exports({key[1]: builds[key] for key in sorted(builds) if key[0] == platform})
            # Digests hardly deflate.
            archive.writestr(zipfile.ZipInfo(_EXPORTS + platform), msgspec.msgpack.encode(exports))
    staged.replace(path)


def _encode_project(rows: Sequence[Row]) -> _Project:
    symbols = {symbol for row in rows for symbol in row.measurement.nvidia_exports}
    for part in (part for row in rows for part in row.measurement.parts()):
        symbols |= part.torch_symbols | part.nvidia_symbols
    places = {symbol: index for index, symbol in enumerate(sorted(symbols))}

    def encode(measurement: Measurement) -> msgspec.Raw:
        fields = msgspec.to_builtins(measurement, order="deterministic")
        masked = _with_symbols(fields, lambda names: _as_bytes(sum(1 << places[name] for name in names)))
        return msgspec.Raw(msgspec.msgpack.encode(masked))

    hashes = [b"".join(row.hashes) for row in rows]
    return _Project(" ".join(places), [row.file for row in rows], hashes, [encode(row.measurement) for row in rows])


def _encode_exports(builds: Mapping[str, Build]) -> _Exports:
    releases: dict[int, int] = {}  # as bit masks
    for index, build in enumerate(builds.values()):
        for digest in build.digests:
            releases[digest] = releases.get(digest, 0) | 1 << index
    sets = {each: index for index, each in enumerate(sorted(set(releases.values())))}
    digests = sorted(releases)
    return _Exports(
        {release: build.has_cuda for release, build in builds.items()},
        _little_endian("I", digests).tobytes(),
        _little_endian("H", [sets[releases[digest]] for digest in digests]).tobytes(),
        [_as_bytes(each) for each in sets],
    )


def _with_symbols(measurement: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    parts = (part for component in measurement["components"] for part in component["alternatives"])
    for fields in (measurement, *parts):
        fields.update({name: change(fields[name]) for name in _SYMBOL_FIELDS if name in fields})
    return measurement


def _as_bytes(mask: int) -> bytes:
    return mask.to_bytes(-(-mask.bit_length() // 8), "little")


def _little_endian(kind: str, content: bytes | Sequence[int]) -> array[int]:
    values = array(kind, content)
    if sys.byteorder == "big":
        values.byteswap()
    return values
