"""Getting a project's page: from the network, the cache or a folder."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpulock.index.addresses import Remote, is_local, is_loopback, local_path, shown, split_credentials
from gpulock.index.listing import MalformedListing, Row, file_version, parse_listing
from gpulock.index.model import IndexUnreachable
from gpulock.index.records import Records
from gpulock.index.transport import Refused, Transport
from gpulock.manifest.model import DEFAULT_INDEX
from gpulock.store.cache import Cache

if TYPE_CHECKING:
    import httpx

MAX_LISTING_BYTES = 64 << 20
FRESH_SECONDS = 600

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"


class Pages:
    def __init__(self, transport: Transport, cache: Cache) -> None:
        self.transport = transport
        self.records = Records(cache, "listings-v1")

    def cached(self, remote: Remote, project: str) -> list[Row]:
        """What the page last said, however long ago."""
        record = self.records.read(_page_url(remote, project))
        return record["rows"] if record else []

    def rows(self, remote: Remote, project: str, *, refresh: bool = False, optional: bool = False) -> list[Row]:
        if is_local(remote.url):
            return _local_rows(remote, project)
        url = _page_url(remote, project)
        record = self.records.read(url)
        fresh = record and not refresh and 0 <= time.time() - record["fetched"] < record["lifetime"]
        if not (fresh or (record and self.transport.offline)):
            record = {**self._fetch(remote, url, project, record, optional), "fetched": time.time()}
            self.records.write(url, record)
        rows: list[Row] = record["rows"]
        return rows

    def _fetch(self, remote: Remote, url: str, project: str, old: Any, optional: bool) -> dict[str, Any]:
        etag = old and old.get("etag")
        headers = {"Accept": _ACCEPT} | ({"If-None-Match": etag} if etag else {})

        def consume(response: httpx.Response) -> dict[str, Any]:
            body = self.transport.body(response, MAX_LISTING_BYTES)
            lifetime = _lifetime(remote, response.headers.get("cache-control", ""))
            if response.status_code == 304 and etag:
                return {**old, "lifetime": lifetime}
            if response.status_code != 200:
                raise _unusable(remote, url, f"the server answered {response.status_code}")
            rows = _parse(remote, body, response.headers.get("content-type", ""), str(response.url), project)
            if not rows and body and re.search(rb"(?i)type=[\"']?password", body):
                raise _unusable(remote, url, "it is a sign-in page")
            rows = [self._without_credentials(remote, row) if "@" in row[2] else row for row in rows]
            return {"rows": rows, "etag": response.headers.get("etag"), "lifetime": lifetime}

        try:
            return self.transport.get(remote, url, consume, lambda: headers, optional=optional)
        except Refused as refusal:
            # Vendors serve static files from buckets, which answer 403 for a key that they lack.
            if refusal.status in (404, 410) or (refusal.status == 403 and remote.vendor):
                return {"rows": [], "lifetime": _lifetime(remote, "")}
            raise

    def _without_credentials(self, remote: Remote, row: Row) -> Row:
        url, credentials = split_credentials(row[2])
        if credentials:
            self.transport.learn(remote, url, credentials)
        return (*row[:2], url, *row[3:])


def folder_rows(folders: Iterable[Path], project: str) -> list[Row]:
    """The project's files that lie directly in these folders. Of two with one name, the first wins."""
    rows: dict[str, Row] = {}
    for folder in folders:
        for path in sorted(folder.iterdir()):
            if path.name not in rows and (version := file_version(path.name, project)) and path.is_file():
                rows[path.name] = (path.name, version, path.as_uri(), None, None, None, None, None, None)
    return list(rows.values())


def _page_url(remote: Remote, project: str) -> str:
    return f"{remote.url}{project}/"


def _lifetime(remote: Remote, cache_control: str) -> int:
    """With no word from the server, one's own index is asked every time: its packages are locked as they appear."""
    if re.search(r"no-cache|no-store", cache_control):
        return 0
    if stated := re.search(r"max-age=(\d{1,10})", cache_control):
        return min(int(stated[1]), FRESH_SECONDS)
    public = remote.vendor or remote.name == DEFAULT_INDEX
    return FRESH_SECONDS if public and not is_loopback(remote.url) else 0


def _local_rows(remote: Remote, project: str) -> list[Row]:
    root = local_path(remote.url)
    try:
        for page in (root / project / "index.json", root / project / "index.html"):
            if page.is_file():
                body = page.read_bytes() if page.stat().st_size <= MAX_LISTING_BYTES else None
                return _parse(remote, body, page.suffix, page.as_uri(), project)
        return folder_rows([root / project if (root / project).is_dir() else root], project)
    except OSError as error:
        raise IndexUnreachable(remote.name, f"can't read index `{remote.name}` in {root}: {error.strerror}") from error


def _parse(remote: Remote, body: bytes | None, content_type: str, url: str, project: str) -> list[Row]:
    if body is None:
        raise _unusable(remote, url, f"it is larger than the limit of {MAX_LISTING_BYTES >> 20} MiB")
    try:
        return parse_listing(body, content_type, url, project)
    except MalformedListing as error:
        raise _unusable(remote, url, str(error)) from None


def _unusable(remote: Remote, url: str, problem: str) -> IndexUnreachable:
    hint = "check the index's address, which usually ends in /simple, and its credentials"
    return IndexUnreachable(remote.name, f"can't use {shown(url)} from index `{remote.name}`: {problem}", hint)
