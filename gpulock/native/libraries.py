"""Native libraries by logical name: `cublas`, or `cublas:11` for the soname libcublas.so.11."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tomli

from gpulock.binaries.elf import read_elf
from gpulock.binaries.libraries import is_library, library_of
from gpulock.frozen import frozen
from gpulock.hardware.tables import numbers
from gpulock.probe.commands import matching

# A process must have one C runtime, and the driver's library must be the machine's own and never a stub.
_LEFT_TO_THE_LOADER = ("c", "m", "dl", "rt", "pthread", "util", "stdc++", "gcc_s", "cuda", "nvidia-ml")


@cache
def _table(name: str) -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


@frozen
class Library:
    name: str
    version: str  # of the soname; empty for any
    stems: Sequence[str]
    companions: Sequence[str]  # globs for the stems of libraries that it opens by name
    wheel: str | None  # how the names of the distributions that hold it begin

    @classmethod
    def named(cls, text: str) -> Library:
        name, _, version = text.partition(":")
        row = _table("libraries").get(name, {})
        wheel = _table("supply")["libraries"].get(name, {}).get("wheel")
        return cls(name, version, row.get("files", [name]), row.get("opens", []), wheel)

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def find(self, folders: Iterable[Path]) -> list[Path]:
        """Its files and its companions', all from the first folder that has it. Empty if none does."""
        for folder in folders:
            if found := [path for soname, path in _by_soname(folder, self.stems).items() if self._accepts(soname)]:
                return [*_by_soname(folder, self.companions).values(), *found]
        return []

    def wheel_globs(self) -> list[str]:
        """Where it would be in site-packages."""
        if os.name == "nt":
            return [f"nvidia/*/{folder}/{stem}*.dll" for folder in ("bin", "bin/x86_64") for stem in self.stems]
        names = [f"{stem}.so.*" for stem in self.companions] + [f"{stem}.so.{self.version}*" for stem in self.stems]
        return [f"nvidia/*/lib/lib{name}" for name in names]

    def _accepts(self, soname: str) -> bool:
        if ".so" in soname:
            wanted = numbers(self.version)
            return numbers(soname.partition(".so")[2])[: len(wanted)] == wanted
        return soname.partition("_")[2].startswith(self.version.replace(".", ""))  # cudart64_110.dll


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


def _by_soname(folder: Path, stems: Sequence[str]) -> dict[str, Path]:
    """One file for each soname: the one called by it, if there is one."""
    found: dict[str, Path] = {}
    for path in (path for stem in stems for path in matching(folder, f"*{stem.rstrip('*')}*")):
        if is_library(path.name) and any(fnmatch.fnmatch(library_of(path.name), stem) for stem in stems):
            elf = read_elf(path)
            soname = elf.soname if elf and elf.soname else path.name
            if (elf or ".so" not in path.name) and (soname not in found or path.name == soname):
                found[soname] = path
    return found
