"""A manifest in the making, with a record of what became of each imported line."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpulock.frozen import frozen
from gpulock.interop.addresses import shown
from gpulock.manifest.model import MAIN_GROUP

# Lists that are not groups. No group can have these names.
CONSTRAINTS = ":constraints"
OVERRIDES = ":overrides"


@frozen
class Origin:
    place: str  # "requirements.txt:12", or "pyproject.toml: tool.uv.sources"
    text: str


@frozen
class Change:
    """A line that was rewritten or dropped. It holds no credential and no control character."""

    place: str
    before: str
    after: str | None  # None if dropped
    reasons: tuple[str, ...]
    needs_attention: bool = False  # the environment may lack something until the user acts


@dataclass(eq=False)
class Line:
    """One requirement on its way into the manifest."""

    origin: Origin
    requirement: Requirement
    group: str = MAIN_GROUP
    rank: int = 0  # of two lines that contradict each other, the higher rank stays
    settings: dict[str, Any] = field(default_factory=dict)  # for [packages.NAME]
    reasons: list[str] = field(default_factory=list)
    needs_attention: bool = False
    standard: str | None = None  # the requirement as pyproject.toml's standard tables have it

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def installs(self) -> bool:
        return self.group not in (CONSTRAINTS, OVERRIDES)

    @property
    def pin(self) -> Version | None:
        """The version after `==`, with any `.*` left off."""
        pins = [each.version for each in self.requirement.specifier if each.operator == "=="]
        return Version(pins[0].removesuffix(".*")) if pins else None

    def because(self, reason: str, *, needs_attention: bool = False) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
        self.needs_attention |= needs_attention

    def set_range(self, text: str) -> None:
        self.requirement.specifier = SpecifierSet(text)

    def restrict(self, marker: str) -> None:
        old = self.requirement.marker
        self.requirement.marker = Marker(f"({old}) and ({marker})" if old else marker)

    def __str__(self) -> str:
        """As people write it: lower bounds first, and quotes that need no escaping in TOML."""
        requirement = self.requirement
        text = requirement.name + (f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else "")
        if requirement.url:
            text += f" @ {requirement.url}" + (" " if requirement.marker else "")
        else:
            text += ",".join(sorted(map(str, requirement.specifier), key=lambda each: ("=~>!<".index(each[0]), each)))
        marker = str(requirement.marker or "")
        return text + (f"; {marker if chr(39) in marker else marker.replace(chr(34), chr(39))}" if marker else "")


@dataclass
class Draft:
    root: Path  # the folder that the manifest goes in
    lines: list[Line] = field(default_factory=list)
    python: str | None = None
    exclude_newer: str | None = None
    backends: set[str] = field(default_factory=set)  # those that the files hint at
    indexes: dict[str, str] = field(default_factory=dict)
    packages: dict[str, dict[str, Any]] = field(default_factory=dict)  # settings that belong to no one line
    prereleases: bool = False
    project: str | None = None  # the name of the pyproject.toml's own package, if it is installed
    frozen_on: str | None = None  # the earliest day on which the file can have been written, if it shows
    changes: list[Change] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # about the result, rather than about one line
    warnings: list[str] = field(default_factory=list)

    def relative(self, path: Path) -> str:
        try:
            return Path(os.path.relpath(path, self.root)).as_posix()
        except ValueError:  # another drive
            return path.as_posix()

    def hint(self, backend: str, line: Line) -> None:
        """A CPU build for one platform or one extra says nothing of the others."""
        is_general = line.group == MAIN_GROUP and not line.requirement.marker
        self.backends.add(backend if is_general else "auto")

    def changed(self, origin: Origin, after: str | None, *reasons: str, needs_attention: bool = False) -> None:
        before, place = shown(origin.text), shown(origin.place)
        change = Change(place, before, after and shown(after), tuple(map(shown, reasons)), needs_attention)
        if change not in self.changes:
            self.changes.append(change)

    def dropped(self, origin: Origin, reason: str, *, needs_attention: bool = False) -> None:
        self.changed(origin, None, reason, needs_attention=needs_attention)

    def remove(self, line: Line, reason: str, *, needs_attention: bool = False) -> None:
        self.lines.remove(line)
        self.dropped(line.origin, reason, needs_attention=needs_attention)


class Unusable(ValueError):
    """A line that can't be carried over. It is dropped, and the user is warned with this reason."""
