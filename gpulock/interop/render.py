"""A finished draft as a manifest's keys and text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tomlkit

from gpulock.interop.draft import CONSTRAINTS, OVERRIDES, Draft, Line
from gpulock.manifest.edit import ManifestEditor
from gpulock.manifest.layout import Keys, TomlText
from gpulock.manifest.model import EXTRA_PREFIX, MAIN_GROUP

_TOP_LISTS = {MAIN_GROUP: "dependencies", CONSTRAINTS: "constraints", OVERRIDES: "overrides"}


def manifest_text(draft: Draft) -> str:
    tables = _tables(draft, draft.lines)
    toml = TomlText(tomlkit.dumps({"dependencies": [], **tables.pop(())}))
    for keys, values in tables.items():
        toml.add_table(keys, values)
    return toml.text


def add_to_pyproject(draft: Draft, editor: ManifestEditor) -> None:
    """Write what the standard tables don't say already."""
    editor.start()
    tables = _tables(draft, [line for line in draft.lines if str(line) != line.standard])
    if tables[()].get("python") == editor.manifest().python:
        tables[()].pop("python", None)
    for keys, values in tables.items():
        for key, value in values.items():
            editor.set((*keys, key), value)


def _tables(draft: Draft, lines: Iterable[Line]) -> dict[Keys, dict[str, Any]]:
    groups: dict[str, list[str]] = {}
    for line in lines:
        members = groups.setdefault(line.group.removeprefix(EXTRA_PREFIX), [])
        if str(line) not in members:
            members.append(str(line))
    lists = {key: _array(groups.pop(group)) for group, key in _TOP_LISTS.items() if group in groups}
    backend = "cpu" if draft.backends == {"cpu"} else None
    scalars = {"python": draft.python, "backend": backend, "exclude-newer": draft.exclude_newer}
    tables: dict[Keys, dict[str, Any]] = {
        ("groups",): {group: _array(members) for group, members in groups.items()},
        ("indexes",): draft.indexes,
    }
    for name, settings in [*draft.packages.items(), *((line.name, line.settings) for line in draft.lines)]:
        tables["packages", name] = tables.get(("packages", name), {}) | settings
    top = lists | {key: value for key, value in scalars.items() if value}
    return {(): top} | {keys: values for keys, values in tables.items() if values}


def _array(members: list[str]) -> Any:
    array = tomlkit.array()
    array.extend(members)
    return array.multiline(len(members) > 1)
