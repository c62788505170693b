"""The `git`, `path` and `url` keys, which uv and Poetry spell alike."""

from __future__ import annotations

from gpulock.documents import Table
from gpulock.interop.draft import Draft, Line, Origin
from gpulock.interop.locations import located_line

LOCATION_KEYS = ("git", "path", "url", "file")


def key_origin(draft: Draft, table: Table, key: str) -> Origin:
    place = f"{draft.relative(table.path)}: {table.prefix.rstrip('.')}"
    return Origin(place, f"{key} = {_written(table.values[key])}")


def address_origin(draft: Draft, index: Table) -> Origin:
    address = index.required("url")
    return Origin(key_origin(draft, index, "url").place, address)


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_written(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_written, value)) + "]"
    return str(value).lower() if isinstance(value, bool) else f'"{value}"'


def apply_source(draft: Draft, line: Line, source: Table, *, editable: bool) -> None:
    """Make the line name the source's location."""
    key = next((key for key in LOCATION_KEYS if key in source), None)
    if key is None:
        raise source.error("", "names no index, git, path or url")
    location = source.required(key)
    if key == "git":
        reference = source.text("rev") or source.text("tag") or source.text("branch")
        location = "git+" + location.removeprefix("git+") + (f"@{reference}" if reference else "")
    if subdirectory := source.text("subdirectory"):
        location += f"#subdirectory={subdirectory}"
    located = located_line(draft, line.origin, location, source.path.parent, line.name, editable=editable)
    line.requirement.url, line.requirement.specifier = located.requirement.url, located.requirement.specifier
    line.settings |= located.settings
    for reason in located.reasons or ["a manifest writes it as `name @ location`"]:
        line.because(reason, needs_attention=located.needs_attention)
