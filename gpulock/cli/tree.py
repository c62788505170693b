"""`gpulock tree`: what requires what."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator

from gpulock.cli.terminal import Terminal
from gpulock.lockfile.model import LockedTarget, Package
from gpulock.lockfile.staleness import OUT_OF_DATE, RELOCK
from gpulock.manifest.model import MAIN_GROUP
from gpulock.project import Project

# A branch, the last branch, and the line that continues under each.
_DRAWN = ("├── ", "└── ", "│   ", "    ")
_PLAIN = ("|-- ", "`-- ", "|   ", "    ")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="NAME", help="only this target")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    project = Project.find(reporter=terminal)
    targets = project.locked_targets(args.target)
    if project.stale_reasons():
        terminal.warn(f"{OUT_OF_DATE}; {RELOCK}")
    strokes = _DRAWN if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN
    text = "\n\n".join("\n".join(_Tree(target, strokes).lines()) for target in targets)
    terminal.out(text + ("\n(*) its requirements are shown above" if " (*)" in text else ""))
    return 0


class _Tree:
    def __init__(self, target: LockedTarget, strokes: tuple[str, str, str, str]) -> None:
        self._target = target
        self._strokes = strokes
        self._expanded: set[str] = set()

    def lines(self) -> Iterator[str]:
        yield f"{self._target.name} (Python {self._target.python}, {self._target.backend})"
        yield from self._branches(self._target.direct, "")

    def _branches(self, names: Iterable[str], indent: str) -> Iterator[str]:
        packages = [package for name in sorted(names) if (package := self._target.package(name))]
        for package in packages:
            is_last, is_repeat = package is packages[-1], package.name in self._expanded
            label = _label(package, with_groups=not indent) + (" (*)" if is_repeat and package.dependencies else "")
            yield indent + self._strokes[is_last] + label
            if not is_repeat:
                self._expanded.add(package.name)
                yield from self._branches(package.dependencies, indent + self._strokes[2 + is_last])


def _label(package: Package, *, with_groups: bool) -> str:
    remarks = [f"for {', '.join(package.stands_for)}"] if package.stands_for else []
    if package.build:
        remarks.append("editable" if package.source and package.source.editable else "source")
    if with_groups and MAIN_GROUP not in package.groups:
        remarks += package.groups
    extras = f"[{','.join(package.extras)}]" if package.extras else ""
    return f"{package.name}{extras} {package.version}" + (f" ({', '.join(remarks)})" if remarks else "")
