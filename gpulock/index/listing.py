"""A project's files by release.

A popular project lists thousands of files, and a lock looks at a few of its releases. So a page is only sorted into
releases as it arrives, and each stays packed, in memory and in the cache, until it is asked for.
"""

from __future__ import annotations

import marshal
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone
from functools import partial
from urllib.parse import urljoin

from gpulock.frozen import frozen
from gpulock.index.filenames import file_version, parse_version
from gpulock.index.legacy import repair_specifiers
from gpulock.index.model import IndexFile, ListedRelease, Listing
from gpulock.index.parsing import Entry, MalformedListing, page_entries

_FORMAT = 4  # of marshal, which every Python 3 reads
_WEB = ("https://", "http://")  # a page on the network may not point at this machine's files
_PLAIN_LINK = re.compile(r"(?:\.\./|/\w)[\w./%+-]*", re.ASCII)  # its address can be worked out later, and can't fail
_SHA256 = re.compile(r"[0-9a-f]{64}")
_UTC_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?Z")


@frozen
class Page:
    base: str = ""  # what links are relative to
    # Newest first: the version, its first upload in UTC ("" if a file has none), and its entries' place in `packed`.
    releases: Sequence[tuple[str, str, int, int]] = ()
    packed: bytes | memoryview = b""

    def listing(self, index: str, project: str, cutoff: str | None = None) -> Listing:
        """With a `cutoff` in UTC, only what was uploaded before it."""

        def files(version: str, start: int, end: int) -> tuple[IndexFile, ...]:
            found: dict[str, IndexFile] = {}
            for entry in marshal.loads(self.packed[start:end]):
                uploaded = _utc_time(entry.get("upload-time"))
                if entry["filename"] not in found and (not cutoff or uploaded < cutoff):
                    found[entry["filename"]] = _index_file(entry, index, project, version, self.base, uploaded)
            return tuple(found.values())

        return Listing(
            ListedRelease(index, project, parse_version(version), partial(files, version, start, end))
            for version, uploaded, start, end in self.releases
            if not cutoff or uploaded < cutoff
        )

    def link(self, name: str, project: str) -> str | None:
        """The address of the file with this name."""
        if version := file_version(name, project):
            for listed, _, start, end in self.releases:
                if listed == version or parse_version(listed) == parse_version(version):
                    entries = marshal.loads(self.packed[start:end])
                    return next((_address(entry, self.base) for entry in entries if entry["filename"] == name), None)
        return None


def parse_page(
    body: bytes, content_type: str, url: str, project: str, without_secret: Callable[[str], str] = str
) -> Page:
    """`without_secret` is given each link that may hold credentials, and gives what is kept of it."""
    try:
        return make_page(*page_entries(body, content_type, url), project, without_secret)
    except MalformedListing:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise MalformedListing("it is not a valid project page") from error


def make_page(entries: Iterable[Entry], base: str, project: str, without_secret: Callable[[str], str] = str) -> Page:
    """Of the project's wheels and sdists. Other kinds of file, and names that hold no valid version, are left out."""
    schemes = (*_WEB, "file:") if base.startswith("file:") else _WEB
    has_plain_base = base.startswith(schemes) and "@" not in base
    spellings: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if not (version := file_version(entry["filename"], project)):
            continue
        link = entry["url"]
        if not (link.startswith(schemes) or (has_plain_base and _PLAIN_LINK.fullmatch(link))):
            link = entry["url"] = urljoin(base, link)
            if not link.startswith(schemes):
                continue
        if "@" in link:
            entry["url"] = without_secret(link)
        spellings[version].append(entry)
    by_version: dict[object, tuple[str, list[Entry]]] = {}
    for version in sorted(spellings, key=parse_version, reverse=True):
        by_version.setdefault(parse_version(version), (version, []))[1].extend(spellings[version])
    releases, parts, end = [], [], 0
    for version, members in by_version.values():
        parts.append(marshal.dumps(members, _FORMAT))
        releases.append((version, _first_upload(members), end, end := end + len(parts[-1])))
    return Page(base.partition("?")[0] if has_plain_base else "", tuple(releases), b"".join(parts))


def _first_upload(entries: list[Entry]) -> str:
    times = [entry.get("upload-time") for entry in entries]
    if all(isinstance(time, str) and time[-1:] == "Z" for time in times):  # these sort as text
        return _utc_time(min(map(str, times)))
    return min(map(_utc_time, times))


def _index_file(entry: Entry, index: str, project: str, version: str, base: str, uploaded: str) -> IndexFile:
    size, python, yanked = entry.get("size"), entry.get("requires-python"), entry.get("yanked")
    metadata = entry.get("core-metadata") or entry.get("dist-info-metadata")
    return IndexFile(
        index,
        project,
        entry["filename"],
        parse_version(file_version(entry["filename"], project) or version),
        _address(entry, base),
        size if type(size) is int and size > 0 else None,
        _sha256(entry.get("hashes")),
        repair_specifiers(python) if isinstance(python, str) else None,
        (yanked if isinstance(yanked, str) else "") if yanked else None,
        datetime.fromisoformat(uploaded) if uploaded else None,
        bool(metadata),
        _sha256(metadata),
    )


def _address(entry: Entry, base: str) -> str:
    link: str = entry["url"].partition("#")[0]
    return urljoin(base, link) if link[0] in "./" else link


def _sha256(hashes: object) -> str | None:
    text = hashes.get("sha256") if isinstance(hashes, dict) else None
    return text if isinstance(text, str) and _SHA256.fullmatch(text := text.lower()) else None


def _utc_time(text: object) -> str:
    if not isinstance(text, str):
        return ""
    try:
        if _UTC_TIME.fullmatch(text):
            datetime.fromisoformat(text[:19])
            return text[:19] + "+00:00"
        moment = datetime.fromisoformat(re.sub(r"\.\d+", "", text))
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc).isoformat()
    except (ValueError, OverflowError):
        return ""
