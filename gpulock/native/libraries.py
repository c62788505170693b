"""Finding native libraries by logical name, such as `cublas`, or `cublas:11` for the soname libcublas.so.11."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import tomli

from gpulock.binaries.elf import read_elf
from gpulock.binaries.libraries import is_library, library_of
from gpulock.hardware.tables import numbers
from gpulock.probe.commands import matching

# A process must have one C runtime, and the driver's library must be the machine's own and never a stub.
_LEFT_TO_THE_LOADER = ("c", "m", "dl", "rt", "pthread", "util", "stdc++", "gcc_s", "cuda", "nvidia-ml")


@cache
def _table() -> dict[str, dict[str, list[str]]]:
    return tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def file_stems(name: str) -> list[str]:
    """What `library_of` gives, in lower case, for the files that can be this library."""
    return [stem.lower() for stem in _table().get(name.lower(), {}).get("files", [name])]


class LibraryFolders:
    """Folders in order of preference."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._files = {
            folder: [path for path in matching(folder, "*") if is_library(path.name)]
            for folder in dict.fromkeys(folders)
        }

    def find(self, library: str) -> list[Path]:
        """The library and its companions, all from the first folder that has it. Empty if none does."""
        name, _, version = library.partition(":")
        for files in self._files.values():
            found = {path: soname for path, soname in _sonames(files, file_stems(name)).items() if _is(soname, version)}
            if found:
                return [*_sonames(files, _table().get(name.lower(), {}).get("opens", [])), *found]
        return []


def in_loading_order(libraries: Iterable[Path], folders: Sequence[Path]) -> list[Path]:
    """The libraries, each after those that it needs from its own folder or from `folders`."""
    ordered: list[Path] = []
    seen = set()

    def visit(path: Path) -> None:
        if path in seen:
            return
        seen.add(path)
        elf = read_elf(path)
        for soname in elf.needed if elf else ():
            places = (folder / soname for folder in (path.parent, *folders))
            if library_of(soname) not in _LEFT_TO_THE_LOADER and (found := next(filter(Path.exists, places), None)):
                visit(found)
        ordered.append(path)

    for library in libraries:
        visit(library)
    return ordered


def _sonames(files: Iterable[Path], stems: Sequence[str]) -> dict[Path, str]:
    """One file for each soname: the one called by it, if there is one."""
    found: dict[str, Path] = {}
    for path in files:
        if any(fnmatch.fnmatchcase(library_of(path.name).lower(), stem) for stem in stems) and path.exists():
            elf = read_elf(path)
            soname = elf.soname if elf and elf.soname else path.name
            if (elf or ".so" not in path.name) and (soname not in found or path.name == soname):
                found[soname] = path
    return {path: soname for soname, path in found.items()}


def _is(soname: str, version: str) -> bool:
    if ".so" in soname:
        wanted = numbers(version)
        return numbers(soname.partition(".so")[2])[: len(wanted)] == wanted
    return soname.partition("_")[2].startswith(version.replace(".", ""))  # cudart64_110.dll
