"""gpulock why"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpulock.cli.terminal import Terminal
from gpulock.project import Project

if TYPE_CHECKING:
    from gpulock.locking.outcome import Explanation

_MAX_CHAINS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a locked package")
    parser.add_argument("--target", metavar="T", help="explain it for this target alone")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    explanations = Project.find(reporter=terminal).why(args.name, args.target)
    terminal.out("\n\n".join("\n".join(_lines(each, args.name)) for each in explanations))
    return 0


def _lines(explanation: Explanation, name: str) -> Iterator[str]:
    yield f"{explanation.package} on {explanation.target}"
    yield "  It is there because:"
    paths = {tuple(chain[:end]) for chain in explanation.chains[:_MAX_CHAINS] for end in range(1, len(chain) + 1)}
    yield from (f"  {'  ' * len(path)}{path[-1]}" for path in sorted(paths))
    if len(explanation.chains) > _MAX_CHAINS:
        yield f"    and {len(explanation.chains) - _MAX_CHAINS} more"
    if explanation.upgrade:
        yield f"  The lock keeps its pin; `gpulock lock -P {name}` would take {explanation.upgrade}."
    if explanation.held_back:
        yield "  Newer releases:"
        yield from (f"    {each.text}" for each in explanation.held_back)
    elif not explanation.upgrade:
        yield "  It is the newest release."
    if explanation.no_wheel:
        yield "  It is compiled because no wheel will do:"
        yield from (f"    {each.text}" for each in explanation.no_wheel)
    if explanation.rules:
        yield "  Rules that apply:"
        yield from (f"    {why}" for why in explanation.rules)
