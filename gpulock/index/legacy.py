"""Repairs for specifiers that old tools accepted. Only for what third parties wrote: the user's lines stay strict."""

from __future__ import annotations

import re
from functools import lru_cache

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

_REPAIRS = (
    (r"['\"]", ""),  # >='2.7'
    (r"(?<=[\w*])\s*(?=[<>!~]=?|==)", ","),  # >=1.0<2
    (r"(?<=\d)\*", ".*"),  # !=3.0*
    (r"(?<=\d)\.[xX]\b", ".*"),  # ==2.x
    (r"(\.\*)+", ".*"),  # ==3.*.*
    (r">\s*([\d.]+)\.\*", r">=\1"),  # >3.4.* lets 3.4.1 in
    (r"([<>~]=?\s*[\d.]+)\.\*", r"\1"),  # >=1.9.*
    (r"([<>~]=?\s*[\w.!]+)\+[\w.-]+", r"\1"),  # >=2.1+cu118
    (r"([<>]=?)\s*dev\b", r"\g<1>0.dev0"),  # >dev
    (r"(?<=\d)\.(?=\s*(,|$))", ""),  # >=3.6.
    (r"~=\s*(\d+)(?=\s*(,|$))", r"~=\1.0"),  # ~=3
    (r"^[\s,]+|[\s,]+$|,\s*(?=,)", ""),  # stray commas
)
_REQUIREMENT = re.compile(r"\s*([\w.-]+\s*(?:\[[^\]]*\])?)([^;]*)(;.*)?", re.DOTALL)
_MAX_REPAIRED_LENGTH = 1000


@lru_cache(maxsize=4096)
def repair_specifiers(text: str) -> str | None:
    """The text in a form that SpecifierSet accepts; None if it is empty or beyond repair."""
    if not _is_valid(text) and len(text) <= _MAX_REPAIRED_LENGTH:
        for pattern, replacement in _REPAIRS:
            text = re.sub(pattern, replacement, text)
    return text.strip() or None if _is_valid(text) else None


@lru_cache(maxsize=1 << 15)
def lenient_requirement(text: str) -> Requirement | None:
    """None if it is beyond repair. Releases repeat each other's lines, so results are shared: don't change one."""
    if (requirement := _strict_requirement(text)) or not (match := _REQUIREMENT.fullmatch(text)):
        return requirement
    specifiers = repair_specifiers(match[2].strip().removeprefix("(").removesuffix(")"))
    return _strict_requirement(f"{match[1]}{specifiers}{match[3] or ''}") if specifiers else None


def _strict_requirement(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except (InvalidRequirement, InvalidSpecifier, RecursionError):
        return None


def _is_valid(text: str) -> bool:
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        return False
    return True
