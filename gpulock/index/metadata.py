"""Core metadata: METADATA and PKG-INFO as plain fields, which the cache keeps, and those fields as `Metadata`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from packaging.utils import canonicalize_name
from packaging.version import Version

from gpulock.index.legacy import lenient_requirement, repair_specifiers
from gpulock.index.model import Metadata, RequirementLines, UnusableMetadata
from gpulock.manifest.requirements import without_credentials

MAX_METADATA_BYTES = 16 << 20

_HEADER = re.compile(r"^([\w-]+):(.*(?:\n[ \t].*)*)", re.MULTILINE)
_NAME = r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*"
_CLAUSE = r"(?:[<>]=?|[=!]=) ?[0-9]{1,9}(?:\.[0-9]{1,9})*"
# Only lines that are sure to be valid.
_PLAINLY_FOR_AN_EXTRA = re.compile(
    rf"""{_NAME}(?:\[{_NAME}\])? ?(?:{_CLAUSE}(?:, ?{_CLAUSE})* ?)?; extra == (['"])(?P<extra>{_NAME})\1"""
)


class Fields(TypedDict):
    name: str
    version: str | None
    requires: list[str]
    extras: list[str]
    requires_python: str | None
    build_requires: list[str]
    origin: str


def parse_metadata(text: bytes, origin: str) -> Metadata:
    return from_fields(header_fields(parse_headers(text), origin))


def parse_headers(text: bytes) -> dict[str, list[str]]:
    """Values by lower-case name. The description after the headers, often most of the file, is never parsed."""
    head = text.replace(b"\r\n", b"\n").lstrip().partition(b"\n\n")[0].decode("utf-8-sig", errors="replace")
    headers = defaultdict(list)
    for name, value in _HEADER.findall(head):
        if value := " ".join(value.split()):
            headers[name.lower()].append(value)
    return dict(headers)


def header_fields(headers: dict[str, list[str]], origin: str) -> Fields:
    if "name" not in headers or "version" not in headers:
        raise UnusableMetadata("its metadata has no name or no version")
    return Fields(
        name=headers["name"][0],
        version=headers["version"][0],
        requires=headers.get("requires-dist", []),
        extras=headers.get("provides-extra", []),
        requires_python=next(iter(headers.get("requires-python", [])), None),
        build_requires=[],
        origin=origin,
    )


def from_fields(fields: Fields) -> Metadata:
    try:
        version = None if fields["version"] is None else Version(fields["version"])
    except ValueError:
        raise UnusableMetadata(f"its metadata has the invalid version `{fields['version']}`") from None
    return Metadata(
        name=canonicalize_name(fields["name"]),
        version=version,
        requires=_requirements(fields["requires"], only_a_guess=fields["origin"] == "unknown"),
        extras=frozenset(map(canonicalize_name, fields["extras"])),
        requires_python=repair_specifiers(fields["requires_python"] or ""),
        build_requires=tuple(_requirements(fields["build_requires"])),
        origin=fields["origin"],
    )


def too_large() -> UnusableMetadata:
    return UnusableMetadata(f"its metadata is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")


def _requirements(lines: Iterable[str], only_a_guess: bool = False) -> RequirementLines:
    valid: list[tuple[str | None, str]] = []
    for line in lines:
        if plain := _PLAINLY_FOR_AN_EXTRA.fullmatch(line):
            valid.append((canonicalize_name(plain["extra"]), line))
        elif lenient_requirement(line):
            valid.append((None, line))
        elif not only_a_guess:
            raise UnusableMetadata(f"its metadata has the invalid requirement `{without_credentials(line)[:200]}`")
    return RequirementLines(tuple(valid))
