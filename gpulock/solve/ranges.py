"""Merging releases that share a reason into ranges that a person can read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

from packaging.version import Version

from gpulock.solve.nodes import NEWER_PYTHON, Candidate

T = TypeVar("T")

_NAMES_SHOWN = 3


def merged(
    entries: Iterable[tuple[Candidate, T]], signature: Callable[[T], Hashable]
) -> list[tuple[list[Candidate], T]]:
    """Newest first, each group with the reason of its newest member; for a lowest Python, that of its oldest.

    One line of releases merges only with its neighbours, so that a range is exact. Where several distributions,
    flavours or CUDA versions interleave, all with one reason are merged.
    """
    ordered = sorted(entries, key=lambda entry: Version(entry[0].version.public), reverse=True)
    ordered = [entry for entry in ordered if entry[0].file.yanked is None] or ordered  # they would only split ranges
    groups: dict[Hashable, list[tuple[Candidate, T]]] = {}
    if len({candidate.version.public for candidate, _ in ordered}) == len(ordered):
        runs = groupby(ordered, lambda entry: (entry[0].name, signature(entry[1])))
        groups = {number: list(run) for number, (_, run) in enumerate(runs)}
    else:
        for entry in ordered:
            groups.setdefault(signature(entry[1]), []).append(entry)
    return [
        ([candidate for candidate, _ in group], group[-1 if signature(group[0][1]) == NEWER_PYTHON else 0][1])
        for group in groups.values()
    ]


def versions_label(candidates: Sequence[Candidate]) -> str:
    versions = sorted({candidate.version for candidate in candidates})
    if len(versions) == 1:
        return str(versions[0])
    first, last = versions[0].public, versions[-1].public
    return first if first == last else f"{first} to {last}"


def label(candidates: Sequence[Candidate]) -> str:
    """Such as `torch 2.11.0 to 2.16.0`."""
    names = list(dict.fromkeys(candidate.name for candidate in candidates))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    flavours = dict.fromkeys(each.flavour for each in candidates)
    suffix = f" ({', '.join(flavours)})" if all(flavours) and len({each.version for each in candidates}) > 1 else ""
    return f"{', '.join(names[:_NAMES_SHOWN])}{more} {versions_label(candidates)}{suffix}"
