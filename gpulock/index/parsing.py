"""A project's page, in either form, as entries in the shape of the JSON form."""

from __future__ import annotations

import html
import json
import re
from typing import Any
from urllib.parse import unquote, urljoin

_TAG = re.compile(r"""<!--.*?(?:-->|\Z)|<(a|base)\s((?:[^<>"']+|"[^"]*"|'[^']*')*)""", re.IGNORECASE | re.DOTALL)
_ATTRIBUTE = re.compile(r"""([\w-]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*)))?""")

Entry = dict[str, Any]


class MalformedListing(ValueError):
    pass


def page_entries(body: bytes, content_type: str, url: str) -> tuple[list[Entry], str]:
    """The entries, unchecked, and the address that their links are relative to."""
    if "json" in content_type or body.lstrip()[:1] == b"{":
        return _json_entries(body), url
    return _html_entries(body.decode(errors="replace"), url)


def _json_entries(body: bytes) -> Any:
    page = json.loads(body)
    version = str(page.get("meta", {}).get("api-version", "1"))
    if version.partition(".")[0] != "1":
        raise MalformedListing(f"it uses version {version[:20]} of the index API, and gpulock knows version 1")
    return page["files"]


def _html_entries(text: str, url: str) -> tuple[list[Entry], str]:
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
