"""A project's page, in JSON or HTML, as plain rows. Pages list thousands of files, so each step here is kept cheap."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urljoin

from packaging.utils import canonicalize_name
from packaging.version import Version

from gpulock.index.legacy import repair_specifiers
from gpulock.index.model import IndexFile

# name, version, url, size, sha256, requires-python, yanked, upload time in UTC, and the metadata file's sha256
# ("" if it has none; None without such a file)
Row = tuple[str, str, str, int | None, str | None, str | None, str | None, str | None, str | None]

SDIST_SUFFIXES = (".tar.gz", ".zip", ".tar.bz2", ".tgz", ".tar.xz", ".tar")

_WHEEL = re.compile(r"(\w[\w.]*)-([\w.+!]+)(?:-\d[\w.]*)?-\w[\w.]*-\w[\w.]*-\w[\w.]*\.whl", re.ASCII)
_PLAIN_NAME = re.compile(r"\w[\w.+!-]*", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_UTC_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?Z")
_TAG = re.compile(r"""<!--.*?(?:-->|\Z)|<(a|base)\s((?:[^<>"']+|"[^"]*"|'[^']*')*)""", re.IGNORECASE | re.DOTALL)
_ATTRIBUTE = re.compile(r"""([\w-]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*)))?""")


class MalformedListing(ValueError):
    pass


def parse_listing(body: bytes, content_type: str, url: str, project: str) -> list[Row]:
    """The project's wheels and sdists. Other kinds of file, and names that hold no valid version, are left out."""
    try:
        if "json" in content_type or body.lstrip()[:1] == b"{":
            return list(_rows(_json_entries(body), url, project))
        entries, base = _html_entries(body.decode(errors="replace"), url)
        return list(_rows(entries, base, project))
    except MalformedListing:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise MalformedListing("it is not a valid project page") from error


def index_files(rows: Iterable[Row], index: str, project: str) -> tuple[IndexFile, ...]:
    return tuple(
        IndexFile(
            index,
            project,
            name,
            _version(version),
            url,
            size,
            sha256,
            python,
            yanked,
            datetime.fromisoformat(uploaded) if uploaded else None,
            metadata is not None,
            metadata or None,
        )
        for name, version, url, size, sha256, python, yanked, uploaded, metadata in rows
    )


def file_version(name: str, project: str) -> str | None:
    """The version in the name of one of this project's wheels or sdists."""
    if wheel := _WHEEL.fullmatch(name):
        return wheel[2] if _normalised(wheel[1]) == project and _is_version(wheel[2]) else None
    suffix = next((suffix for suffix in SDIST_SUFFIXES if name.endswith(suffix)), None)
    if suffix and _PLAIN_NAME.fullmatch(name):
        for prefix, version in _splits(name.removesuffix(suffix)):
            if _normalised(prefix) == project and _is_version(version):
                return version
    return None


def possible_projects(name: str) -> list[str]:
    """The projects that a file may belong to, likeliest first: an old sdist's name can be read in several ways."""
    projects = (str(_normalised(prefix)) for prefix, _ in _splits(name))
    return [project for project in projects if file_version(name, project)][::-1]


def _splits(stem: str) -> Iterator[tuple[str, str]]:
    return ((stem[: dash.start()], stem[dash.end() :]) for dash in re.finditer("-", stem))


def _json_entries(body: bytes) -> Any:
    page = json.loads(body)
    version = str(page.get("meta", {}).get("api-version", "1"))
    if version.partition(".")[0] != "1":
        raise MalformedListing(f"it uses version {version[:20]} of the index API, and gpulock knows version 1")
    return page["files"]


def _html_entries(text: str, url: str) -> tuple[list[dict[str, Any]], str]:
    """The links in the shape of the JSON form, and the address that they are relative to."""
    entries = []
    for tag, inside in _TAG.findall(text):
        found = {key.lower(): html.unescape(a or b or c) for key, a, b, c in _ATTRIBUTE.findall(inside)}
        if not (link := found.get("href", "").strip()):
            continue
        if tag.lower() == "base":
            url = urljoin(url, link)
            continue
        link, _, fragment = link.partition("#")
        metadata = found.get("data-core-metadata", found.get("data-dist-info-metadata", "false"))
        size = found.get("data-size", "")
        entries.append(
            {
                "filename": unquote(link.partition("?")[0].rpartition("/")[2]),
                "url": link,
                "hashes": _hashes(fragment),
                "size": int(size) if size.isdecimal() else None,
                "requires-python": found.get("data-requires-python"),
                "yanked": "data-yanked" in found and (found["data-yanked"] or True),
                "upload-time": found.get("data-upload-time"),
                "core-metadata": metadata != "false" and _hashes(metadata),
            }
        )
    return entries, url


def _hashes(text: str) -> dict[str, str]:
    return dict(part.partition("=")[::2] for part in text.split("&"))


def _rows(entries: Iterable[dict[str, Any]], base: str, project: str) -> Iterator[Row]:
    # A page on the network may not point at this machine's files.
    schemes = ("https://", "http://", "file:") if base.startswith("file:") else ("https://", "http://")
    seen = set()
    for entry in entries:
        name, url = entry["filename"], entry["url"].partition("#")[0]
        if name in seen or not (version := file_version(name, project)):
            continue
        if not url.startswith(schemes) and not (url := urljoin(base, url)).startswith(schemes):
            continue
        seen.add(name)
        size, python, yanked = entry.get("size"), entry.get("requires-python"), entry.get("yanked")
        metadata = entry.get("core-metadata") or entry.get("dist-info-metadata")
        yield (
            name,
            version,
            url,
            size if type(size) is int and size > 0 else None,
            _sha256(entry.get("hashes")),
            repair_specifiers(python) if isinstance(python, str) else None,
            (yanked if isinstance(yanked, str) else "") if yanked else None,
            _utc_time(entry.get("upload-time")),
            (_sha256(metadata) or "") if metadata else None,
        )


def _sha256(hashes: object) -> str | None:
    text = hashes.get("sha256") if isinstance(hashes, dict) else None
    return text if isinstance(text, str) and _SHA256.fullmatch(text := text.lower()) else None


def _utc_time(text: object) -> str | None:
    if not isinstance(text, str):
        return None
    try:
        if _UTC_TIME.fullmatch(text):
            datetime.fromisoformat(text[:19])
            return text[:19] + "+00:00"
        moment = datetime.fromisoformat(re.sub(r"\.\d+", "", text))
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc).isoformat()
    except (ValueError, OverflowError):
        return None


_normalised = lru_cache(maxsize=4096)(canonicalize_name)
_version = lru_cache(maxsize=1 << 15)(Version)


def _is_version(text: str) -> bool:
    try:
        _version(text)
    except ValueError:
        return False
    return True
