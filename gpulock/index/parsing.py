"""The HTML form of a project's page, as entries in the shape of the JSON form."""

from __future__ import annotations

import html
import re
from urllib.parse import unquote, urljoin

from gpulock.index.listing import Entry

_TAG = re.compile(r"""<!--.*?(?:-->|\Z)|<(a|base)\s((?:[^<>"']+|"[^"]*"|'[^']*')*)""", re.IGNORECASE | re.DOTALL)
_ATTRIBUTE = re.compile(r"""([\w-]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*)))?""")


def html_entries(text: str, url: str) -> tuple[list[Entry], str]:
    """The entries, unchecked, and the address that their links are relative to."""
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
