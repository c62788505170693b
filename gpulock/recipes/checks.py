"""The part of a recipe that `gpulock check` reads. docs/check.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from pathlib import Path

from gpulock.documents import Table
from gpulock.frozen import frozen
from gpulock.recipes.conditions import Condition, read_condition

CHECK_KEYS = ("name", "when", "why", "script", "long", "ranks", "timeout", "env")
OPTIONAL_KEYS = ("files", "why")


@frozen
class Check:
    name: str
    why: str
    script: Path
    when: Condition = field(default_factory=Condition)
    long: bool = False  # run only with `check --test`
    ranks: int | None = None  # started with mpiexec
    timeout: int | None = None  # seconds
    env: Mapping[str, str] = field(default_factory=dict)


def read_check(table: Table) -> Check:
    table.allow_only(CHECK_KEYS)
    script = table.path.parent / table.required("script")
    if not script.is_file():
        raise table.error("script", f"there is no file {script}", "a script's path is from its recipe's folder")
    return Check(
        name=table.required("name"),
        why=" ".join(table.required("why").split()),
        script=script,
        when=read_condition(table.table("when")),
        long=table.flag("long"),
        ranks=_positive(table, "ranks"),
        timeout=_positive(table, "timeout"),
        env=table.text_map("env"),
    )


def read_optional(table: Table) -> tuple[str, ...]:
    """Globs, from site-packages, for binaries that the package can do without."""
    table.allow_only(OPTIONAL_KEYS)
    table.required("why")
    return table.texts("files")


def _positive(table: Table, key: str) -> int | None:
    if key in table and table.integer(key) < 1:
        raise table.error(key, "must be 1 or more")
    return table.integer(key) if key in table else None
