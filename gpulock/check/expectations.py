"""What a locked target expects of the loader."""

from __future__ import annotations

from collections.abc import Callable

from gpulock.check.findings import Status
from gpulock.check.inventory import Installed
from gpulock.check.libraries import Expectations
from gpulock.lockfile.model import LockedTarget
from gpulock.native.libraries import Library

_NOT_IN_A_TOOLKIT = ("cudnn", "nccl")


def locked_expectations(
    target: LockedTarget, is_optional: Callable[[Installed, str], bool], machine_status: Status, sync: str
) -> Expectations:
    """`sync` is the command that makes the environment."""
    loads = {package.name: package.libraries for package in target.packages}
    names = {*target.needs.provides}
    if target.needs.toolkit:
        names |= {Library.named(name).name for each in loads.values() for name in each} - {*_NOT_IN_A_TOOLKIT}
    own = names | {stem for name in names for stem in Library.named(name).stems}
    return Expectations(
        remedy=f"run `{sync} --reinstall`",
        is_optional=is_optional,
        loads=loads,
        from_machine=own.__contains__,
        machine_status=machine_status,
        machine_remedy=f"the lock leaves this to the machine: load its module, and run `{sync} --reinstall`",
    )
