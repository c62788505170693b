"""What could move, what holds the rest, and what a newer driver or another GPU allows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from packaging.requirements import Requirement
from packaging.version import Version

from gpulock.base.errors import GpulockError
from gpulock.base.progress import Reporter, count
from gpulock.base.values import replace
from gpulock.compat import fitness
from gpulock.hardware import cuda as toolkits
from gpulock.hardware.machine import Machine
from gpulock.hardware.tables import numbers
from gpulock.lockfile.model import Lock, LockedTarget
from gpulock.locking.locker import Locker, Place, Upgrade
from gpulock.manifest.model import DEFAULT_ENVIRONMENT, Manifest
from gpulock.solve.held_back import HeldBack, Reasons
from gpulock.solve.solver import Solution


@dataclass(frozen=True)
class Move:
    """A package's step from one version to another."""

    name: str
    old: str
    new: str
    is_direct: bool = True

    @property
    def back(self) -> str:
        return f"{self.name} back from {self.old} to {self.new}"


@dataclass(frozen=True)
class Outdated:
    """What could move on one target."""

    target: str
    environment: str
    movable: list[Move]  # by `lock -U`
    held: Mapping[str, list[HeldBack]]  # by package
    driver: str | None  # a newer one that would unlock something
    unlocked: list[Move]


def outdated(manifest: Manifest, lock: Lock, targets: Sequence[LockedTarget], reporter: Reporter) -> list[Outdated]:
    with Locker(manifest, lock, Upgrade(everything=True), False, reporter) as locker:
        locker.gives_hints = False
        alone = cache(lambda at: locker.solve(at, lock.targets_of(at.environment)[at.target].machine))
        with reporter.task(f"Solving for {count(len({each.name for each in targets}), 'target')}"):
            return [_outdated(locker, lock, target, alone) for target in targets]


def _outdated(locker: Locker, lock: Lock, target: LockedTarget, alone: Callable[[Place], Solution]) -> Outdated:
    place, bounds = Place(target.environment, target.name), agreed(locker, lock, target, alone)
    default = None if target.environment == DEFAULT_ENVIRONMENT else lock.targets.get(target.name)
    default = default and locker.entry(alone(Place(DEFAULT_ENVIRONMENT, target.name)))
    solution = locker.solve(place, target.machine, bounds, default) if bounds or default else alone(place)
    reasons = Reasons(solution)
    held = {solution.candidates[key].name: each for key in _main(solution) if (each := reasons.held_back(key))}
    driver, unlocked = _next_driver(target.machine, held), []
    if driver:
        with suppress(GpulockError):
            newer = locker.solve(place, replace(target.machine, driver=driver, driver_cuda=None), bounds, default)
            now = {key: str(each.version) for key, each in solution.candidates.items()}
            unlocked = [*_gains(now, newer, _main(newer))]
    locked = {locker.book.key(package.name): package.version for package in target.packages}
    moves = [*_gains(locked, solution, list(solution.candidates)), *moved_back(target, solution)]
    return Outdated(place.target, place.environment, moves, held, driver if unlocked else None, unlocked)


def moved_back(target: LockedTarget, solution: Solution, leaving: Collection[str] = ()) -> Iterator[Move]:
    """The direct dependencies that are older in the solution, although the manifest still admits what was locked."""
    for key, line in solution.direct().items():
        chosen, old = solution.candidates[key], target.package(key)
        is_older = old and Version(chosen.version.public) < Version(Version(old.version).public)
        if old and is_older and key not in leaving and line.requirement.specifier.contains(old.version, True):
            yield Move(chosen.name, old.version, str(chosen.version))


def agreed(
    locker: Locker, lock: Lock, target: LockedTarget, alone: Callable[[Place], Solution]
) -> dict[str, Requirement]:
    """What `same-versions` holds this target to: the lowest that another could get, with the same pin let go."""
    bounds = {}
    for name in locker.manifest.same_versions:
        others = (
            each for each in lock.targets_of(target.environment).values() if each is not target and each.package(name)
        )
        chosen = (alone(Place(each.environment, each.name)).candidates.get(locker.book.key(name)) for each in others)
        if versions := [candidate.version for candidate in chosen if candidate]:
            bounds[name] = Requirement(f"{name}<={min(versions).public}")
    return bounds


def newly_possible(
    manifest: Manifest, previous: Lock, solutions: Mapping[Place, Solution], offline: bool, reporter: Reporter
) -> Iterator[tuple[Place, str]]:
    """Pins stay when a target's driver or GPU changes, so this tells what the old one had ruled out."""
    changed = {
        place: (old.machine, solution)
        for place, solution in solutions.items()
        if (old := _hardware_changed(previous, place, solution.solver.problem.machine))
    }
    if not changed:
        return
    with Locker(manifest, previous, Upgrade(everything=True), offline, reporter) as locker:
        locker.gives_hints = False
        for place, (before, solution) in changed.items():
            with suppress(GpulockError):
                free = locker.solve(place, solution.solver.problem.machine)
                now = {key: str(each.version) for key, each in solution.candidates.items()}
                keys = [key for key in _main(free) if _ruled_out_by(before, free, key)]
                if gains := [f"{each.name} {each.new} (locked: {each.old})" for each in _gains(now, free, keys)]:
                    yield place, f"can now run {', '.join(gains)}; `gpulock lock -U --target {place.target}` upgrades"


def _hardware_changed(previous: Lock, place: Place, machine: Machine) -> LockedTarget | None:
    old = previous.targets_of(place.environment).get(place.target)
    is_same = old and (old.machine.driver_version, old.machine.gpus) == (machine.driver_version, machine.gpus)
    return None if is_same or not machine.gpus else old


def _ruled_out_by(machine: Machine, solution: Solution, key: str) -> bool:
    facts = solution.facts(solution.candidates[key])
    if not facts.gpu_backend or machine.gpu_backend != facts.gpu_backend:
        return bool(facts.gpu_backend)
    return fitness.hardware_rejection(replace(facts, context=replace(facts.context, machine=machine)), "") is not None


def _main(solution: Solution) -> list[str]:
    """The direct dependencies, then the other packages that use the GPU."""
    users = (
        key for key, each in solution.candidates.items() if each.facts.gpu_backend and not each.facts.is_cuda_library
    )
    return list(dict.fromkeys([*solution.direct(), *users]))


def _gains(versions: Mapping[str, str], solution: Solution, keys: list[str]) -> Iterator[Move]:
    direct = solution.direct()
    for key in sorted(keys, key=lambda key: (key not in direct, key)):
        candidate = solution.candidates[key]
        if key in versions and Version(candidate.version.public) > Version(Version(versions[key]).public):
            yield Move(candidate.name, versions[key], str(candidate.version), key in direct)


def _next_driver(machine: Machine, held: Mapping[str, list[HeldBack]]) -> str | None:
    """The newest that any held release asks for, among those that still support the machine's GPUs."""
    ends = [end for gpu in machine.gpus if gpu.capability and (end := toolkits.last_branch(gpu.capability))]
    asked = (each.driver for reasons in held.values() for each in reasons if each.driver)
    return max((each for each in asked if all(numbers(each)[0] <= end for end in ends)), key=numbers, default=None)
