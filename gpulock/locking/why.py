"""Explaining a locked package. The lock stores no reasons, so it is solved again with that package's pin let go."""

from __future__ import annotations

from packaging.utils import canonicalize_name

from gpulock.errors import GpulockError, did_you_mean
from gpulock.lockfile.model import Lock, LockedTarget
from gpulock.locking.locker import Locker, Upgrade
from gpulock.locking.outcome import Explanation
from gpulock.manifest.model import Manifest
from gpulock.progress import Reporter
from gpulock.solve.held_back import Reasons


def explain_package(
    manifest: Manifest, lock: Lock, targets: list[LockedTarget], name: str, reporter: Reporter
) -> list[Explanation]:
    name = canonicalize_name(name)
    holding = [(target, package) for target in targets if (package := target.package(name))]
    if not holding:
        known = {package.name for target in targets for package in target.packages}
        raise GpulockError(f"`{name}` is not in the lock", hints=did_you_mean(name, known))
    explanations = []
    with Locker(manifest, lock, Upgrade(packages=[name]), False, reporter) as locker:
        for target, package in holding:
            solution, key = locker.solve(target.name, target.machine), locker.book.key(package.name)
            if key not in solution.candidates:
                raise GpulockError(f"`{name}` is locked, but is no longer needed", hints=["run `gpulock lock`"])
            reasons, candidate = Reasons(solution), solution.candidates[key]
            rules = [rule.why for rule in solution.inspection(candidate).rules if not rule.build and not rule.extension]
            explanations.append(
                Explanation(
                    target.name,
                    f"{package.name} {package.version}",
                    reasons.chains(key),
                    reasons.held_back(key),
                    reasons.why_compiled(key) if candidate.last_resort else [],
                    list(dict.fromkeys(rules)),
                    None if str(candidate.version) == package.version else str(candidate.version),
                )
            )
    return explanations
