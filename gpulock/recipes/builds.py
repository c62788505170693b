"""The part of a rule that says how a source is built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpulock.documents import Table, read_text
from gpulock.frozen import frozen
from gpulock.lockfile.model import Patch
from gpulock.manifest.requirements import parse_requirement

BUILD_KEYS = (
    *("requires", "constrains", "against", "env", "config-settings", "files", "patches", "headers", "tools"),
    *("gpu-code", "bundle", "links"),
)


@frozen
class BuildRule:
    requires: tuple[Requirement, ...] = ()
    constrains: tuple[Requirement, ...] = ()
    against: tuple[str, ...] = ()  # packages whose very locked file the build must see
    env: Mapping[str, str] = field(default_factory=dict)
    config_settings: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    patches: tuple[Patch, ...] = ()
    headers: tuple[str, ...] = ()  # CUDA libraries to compile against, beyond the rule's `libraries`
    tools: tuple[str, ...] = ()  # conda-forge packages for the toolchain
    gpu_code: bool = False  # the result must hold code for the target's GPUs
    bundle: tuple[str, ...] = ()
    links: tuple[str, ...] = ()


def read_build_rule(table: Table) -> BuildRule:
    table.allow_only(BUILD_KEYS)
    return BuildRule(
        requires=table.parsed_list("requires", parse_requirement),
        constrains=table.parsed_list("constrains", parse_requirement),
        against=tuple(map(canonicalize_name, table.texts("against"))),
        env=table.text_map("env"),
        config_settings=table.text_map("config-settings"),
        files=table.text_map("files"),
        patches=tuple(Patch(name, read_text(table.path.parent / name)) for name in table.texts("patches")),
        headers=table.texts("headers"),
        tools=table.texts("tools"),
        gpu_code=table.flag("gpu-code"),
        bundle=table.texts("bundle"),
        links=table.texts("links"),
    )
