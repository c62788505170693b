"""Holding a built wheel to the lock: a source's requirements were only predicted when it was locked."""

from __future__ import annotations

from packaging.utils import canonicalize_name

from gpulock.errors import GpulockError
from gpulock.hardware.pythons import full_version, marker_environment, python_range
from gpulock.index.metadata import parse_metadata
from gpulock.lockfile.model import LockedTarget, Package
from gpulock.manifest.model import Manifest
from gpulock.progress import Reporter
from gpulock.store.wheels import UnpackedWheel

_READ_FROM_THE_SOURCE = ("static", "egg-info")  # the solver saw these bounds, so a recipe lifted any that is broken


def check_built_wheel(
    wheel: UnpackedWheel, package: Package, target: LockedTarget, manifest: Manifest, reporter: Reporter
) -> None:
    if package.source and package.source.editable and manifest.settings(package.name).requires is not None:
        return  # the user's own folder, whose requirements the manifest has taken over, as after `import`
    markers = marker_environment(target.machine, full_version(target.python, python_range(target.python_range)))
    overridden = {canonicalize_name(requirement.name) for requirement in manifest.overrides}
    lacking = []
    for requirement in parse_metadata(wheel.metadata_file("METADATA"), "wheel").requires:
        name, marker = canonicalize_name(requirement.name), requirement.marker
        applies = not marker or any(marker.evaluate(markers | {"extra": extra}) for extra in ("", *package.extras))
        if not applies or name in overridden:
            continue
        locked = target.package(name)
        if locked is None or not {*package.groups} <= {*locked.groups, *_implied_groups(locked, package)}:
            lacking.append(f"{requirement}, which is not locked for it")
        elif not requirement.specifier.contains(locked.version, prereleases=True):
            problem = f"{requirement}, and {locked.version} is locked"
            if package.build and package.build.metadata in _READ_FROM_THE_SOURCE:
                reporter.detail(f"{package.name} asks for {problem}")
            else:
                lacking.append(problem)
    if lacking:
        raise GpulockError(
            f"the wheel built for {package.name} {package.version} needs what the lock lacks",
            details=lacking,
            hints=[f"list its requirements as `requires = [...]` under [packages.{package.name}], and sync again"],
        )


def _implied_groups(locked: Package, package: Package) -> tuple[str, ...]:
    """What is in the main group, or is a locked dependency, is there whenever the package needs it."""
    return package.groups if "main" in locked.groups or locked.name in package.dependencies else ()
