"""The manifest as frozen types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from datetime import datetime
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpulock.frozen import frozen
from gpulock.hardware.machine import Machine

MAIN_GROUP = "main"
EXTRA_PREFIX = "extra:"  # the project's extra `gpu` is the group `extra:gpu`
DEFAULT_INDEX = "default"


@frozen
class Dependency:
    """One of the user's own lines."""

    requirement: Requirement
    backend: str | None = None
    group: str = MAIN_GROUP

    @cached_property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    def __str__(self) -> str:
        return f"{self.requirement}, backend={self.backend}" if self.backend else str(self.requirement)


@frozen
class PackageSettings:
    backend: str | None = None
    index: str | None = None
    prerelease: bool = False
    rules: bool = True
    without: tuple[str, ...] = ()
    editable: bool = False
    build: str | None = None  # "source" or "wheel"
    env: Mapping[str, str] = field(default_factory=dict)
    config_settings: Mapping[str, str] = field(default_factory=dict)
    build_requires: tuple[Requirement, ...] = ()
    patches: tuple[str, ...] = ()  # relative to the manifest's folder
    requires: tuple[Requirement, ...] | None = None  # replaces what an sdist declares


@frozen
class Manifest:
    path: Path
    dependencies: tuple[Dependency, ...] = ()  # of every group
    groups: tuple[str, ...] = (MAIN_GROUP,)
    python: str | None = None
    backend: str = "auto"
    exclude_newer: datetime | None = None  # files uploaded at or after this moment are left out
    vendor_indexes: bool = True
    same_versions: tuple[str, ...] = ()
    constraints: tuple[Requirement, ...] = ()
    overrides: tuple[Requirement, ...] = ()
    recipes: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    indexes: Mapping[str, str] = field(default_factory=dict)  # addresses as written, credentials included
    targets: Mapping[str, Machine] = field(default_factory=dict)
    packages: Mapping[str, PackageSettings] = field(default_factory=dict)
    project: str | None = None  # the project's own name, if it is a package to install editable

    @property
    def root(self) -> Path:
        return self.path.parent

    @property
    def lock_path(self) -> Path:
        return self.root / "gpulock.lock"

    def settings(self, name: str) -> PackageSettings:
        return self.packages.get(name, _DEFAULT_SETTINGS)


_DEFAULT_SETTINGS = PackageSettings()
