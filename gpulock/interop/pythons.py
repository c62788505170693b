"""The manifest's `python`: what the file names, or else the newest that its age allows."""

from __future__ import annotations

import re

from packaging.version import Version

from gpulock.documents import InvalidValue, read_text
from gpulock.hardware.machine import parse_python
from gpulock.hardware.pythons import KNOWN_PYTHONS, python_range, pythons_in
from gpulock.hardware.tables import numbers
from gpulock.interop import knowledge
from gpulock.interop.draft import Draft, Origin

_VERSION_FILES = (".python-version", "runtime.txt")


def set_python(draft: Draft, origin: Origin, versions: str, reason: str = "Python has a key of its own") -> None:
    reasons, needs_attention = [reason], False
    if single := re.fullmatch(r"(?:==)?(\d\.\d+)(\.\d+)?(\.\*)?", versions):
        versions = single[1]
        if single[2]:
            reasons.append("any patch release will do")
    elif versions in ("", "==3.*", "==3"):
        draft.dropped(origin, "gpulock picks a Python 3 that the packages allow")
        return
    try:
        versions = parse_python(versions)
    except InvalidValue:
        draft.dropped(origin, "it is not a Python version or range", needs_attention=True)
        return
    if not pythons_in(python_range(versions)):
        versions, needs_attention = KNOWN_PYTHONS[-1], True
        reasons = ["it is the oldest Python that gpulock makes environments for; the code may need porting"]
    draft.python = versions
    draft.changed(origin, f'python = "{versions}"', *reasons, needs_attention=needs_attention)


def settle_python(draft: Draft) -> None:
    """Narrow a missing or open range, so that old pins are not compiled for a Python that they predate."""
    allowed = pythons_in(python_range(draft.python))
    if len(allowed) < 2 or _take_version_file(draft, allowed):
        return
    for too_new, reason in sorted(_ceilings(draft), key=lambda ceiling: numbers(ceiling[0])):
        if too_new in allowed[:-1]:
            clauses = [each for each in (draft.python or "").split(",") if each and not each.startswith("<")]
            draft.python = ",".join([*clauses, f"<{too_new}"])
            draft.remarks.append(f'python = "{draft.python}", since {reason}')
            return


def _take_version_file(draft: Draft, allowed: list[str]) -> bool:
    for name in _VERSION_FILES:
        path = draft.root / name
        found = re.match(r"\s*(?:c?python-?)?(3\.\d+)", read_text(path)) if path.is_file() else None
        if found and found[1] in allowed:
            draft.python = found[1]
            draft.remarks.append(f'python = "{draft.python}", as {name} says')
            return True
    return False


def _ceilings(draft: Draft) -> list[tuple[str, str]]:
    """Each Python that is too new, with why."""
    ceilings = []
    if draft.exclude_newer:
        day = draft.exclude_newer[: len("2026-12-01")]
        dates = knowledge.load("pythons")["usable"]["from"].items()
        ceilings += [(python, f"few packages had wheels for {python} on {day}") for python, date in dates if date > day]
    for line in draft.lines:
        row = knowledge.find("pythons", "wheels", line.name)
        if row and line.pin and not line.requirement.marker:
            newest = line.pin.release + ((999,) if str(line.requirement.specifier).endswith("*") else (0,))
            later = [python for python, first in row["first"].items() if Version(first).release > newest]
            ceilings += [(python, f"{line} has no wheel for {python}") for python in later]
    return ceilings
