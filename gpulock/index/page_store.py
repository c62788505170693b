"""Pages in the cache. A record lists the releases, and their entries follow it, each read and checked on its own."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from gpulock.index.listing import Page
from gpulock.index.records import Records
from gpulock.store.cache import Cache

_HELD_BYTES = 64 << 10

Mend = Callable[[], Page]  # gives the page when its record is damaged


class Answer(NamedTuple):
    page: Page
    fetched: float
    lifetime: int
    etag: str | None

    @property
    def is_fresh(self) -> bool:
        return 0 <= time.time() - self.fetched < self.lifetime


class PageStore:
    def __init__(self, cache: Cache) -> None:
        self._records = Records(cache, "listings-v3")

    def read(self, url: str, mend: Mend) -> Answer | None:
        if not (head := self._records.read(url)):
            return None
        return Answer(self._page(url, head, mend), head["fetched"], head["lifetime"], head["etag"])

    def write(self, url: str, answer: Answer, mend: Mend) -> Page:
        """Gives the page to go on with: large ones come to tens of megabytes, so those are left to the disk."""
        page = answer.page
        texts = list(map(page.text_of, range(len(page.versions))))
        starts = accumulate(map(len, texts), initial=0)
        spans = [f"{start}:{len(text)}:{zlib.crc32(text)}" for text, start in zip(texts, starts, strict=False)]
        # As text, columns are read several times faster than as lists.
        columns = {"versions": " ".join(page.versions), "uploads": " ".join(page.uploads), "spans": " ".join(spans)}
        head = {"base": page.base, **columns, **_freshness(answer)}
        self._records.write(url, head, attachment := b"".join(texts))
        return self._page(url, head, mend) if len(attachment) > _HELD_BYTES else page

    def renew(self, url: str, answer: Answer) -> None:
        """The server says that the page with this tag is still the current one."""
        head, attachment = self._records.read_whole(url)
        if head and head["etag"] == answer.etag:
            self._records.write(url, head | _freshness(answer), attachment)

    def _page(self, url: str, head: dict[str, Any], mend: Mend) -> Page:
        versions = head["versions"].split()
        text_of = partial(self._text_of, url, versions, head["spans"].split(), mend)
        return Page(head["base"], versions, head["uploads"].split(" ")[: len(versions)], text_of)

    def _text_of(self, url: str, versions: list[str], spans: list[str], mend: Mend, place: int) -> bytes:
        if text := self._checked(url, spans[place]):
            return text
        version, head = versions[place], self._records.read(url)  # another run may have replaced the record
        newer = dict(zip(head["versions"].split(), head["spans"].split(), strict=True)) if head else {}
        if version in newer and (text := self._checked(url, newer[version])):
            return text
        page = mend()
        return page.text_of(page.versions.index(version)) if version in page.versions else b""

    def _checked(self, url: str, span: str) -> bytes | None:
        start, size, crc = map(int, span.split(":"))
        text = self._records.read_part(url, start, size)
        return text if zlib.crc32(text) == crc else None


def _freshness(answer: Answer) -> dict[str, object]:
    return {"fetched": answer.fetched, "lifetime": answer.lifetime, "etag": answer.etag}
