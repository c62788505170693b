"""One run of the solver over a project's targets."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from threading import RLock
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpulock.base.errors import GpulockError
from gpulock.base.lazy import Once
from gpulock.base.progress import Reporter
from gpulock.base.values import replace
from gpulock.compat.distributions import Metadata
from gpulock.hardware.machine import Machine
from gpulock.hardware.pythons import pythons_in
from gpulock.hardware.tables import dotted, numbers
from gpulock.index.client import Indexes
from gpulock.lockfile.model import WHEELHOUSE, Lock, LockedTarget, Origin, Package
from gpulock.locking.catalog import Sources, TargetCatalog
from gpulock.locking.entry import EntryMaker, pins_of
from gpulock.locking.groups import MovedBack, main_first, sharing
from gpulock.manifest.digest import inputs_digest
from gpulock.manifest.model import MAIN_GROUP, Dependency, Manifest, describe_target
from gpulock.recipes.book import RecipeBook
from gpulock.solve.bounds import Mended, reading_ahead, with_bounds
from gpulock.solve.choices import backend_for, best_solution
from gpulock.solve.explain.prebuilt import remarks_on_failure
from gpulock.solve.problem import Problem, allowed_pythons
from gpulock.solve.solver import Failure, Solution
from gpulock.store.cache import Cache

if TYPE_CHECKING:
    from gpulock.probe.interpreters import Interpreter


class Upgrade(Struct, frozen=True):
    everything: bool = False
    packages: Collection[str] = ()


class Place(NamedTuple):
    """What one resolution is for."""

    environment: str
    target: str


class Locker:
    """A context manager, since it holds connections and threads."""

    def __init__(
        self,
        manifest: Manifest,
        previous: Lock,
        upgrade: Upgrade,
        offline: bool,
        reporter: Reporter,
        deep: bool = False,
    ) -> None:
        self.manifest = manifest
        self.book = RecipeBook.for_manifest(manifest)
        self.upgrading = frozenset(self.book.key(canonicalize_name(name)) for name in upgrade.packages)
        self.is_upgrade = upgrade.everything or bool(upgrade.packages)
        self._previous = previous
        self._deep = deep
        self.gives_hints = True
        kept = (each for each in previous.resolutions if each.environment in manifest.environment_names)
        self._kept = Lock.of(() if upgrade.everything else map(self._less_upgrades, kept), previous.indexes)
        self._reporter = reporter
        indexes = Indexes(
            manifest.indexes,
            Cache.from_environment(),
            reporter,
            root=manifest.root,
            exclude_newer=manifest.exclude_newer,
            own_cutoffs=self._own_cutoffs(),
            offline=offline,
            refresh=self.is_upgrade,
        )
        self.sources = Sources(
            manifest, indexes, self._kept, self._ask_backend, lambda name: self.book.key(name) in self.upgrading
        )
        self.moved_back: dict[Place, MovedBack | None] = {}
        self.mended: dict[Place, Mended] = {}
        self._catalogs: dict[Place, TargetCatalog] = {}
        self._interpreters: Once[Interpreter] = Once()
        self._answers: Once[Metadata] = Once()
        self._asking: dict[str, RLock] = {}

    def __enter__(self) -> Locker:
        self.sources.indexes.__enter__()
        return self

    def __exit__(self, *failure: object) -> None:
        self.sources.background.stop()
        self.sources.indexes.__exit__(*failure)

    def solve(
        self,
        place: Place,
        machine: Machine,
        bounds: Mapping[str, Requirement] | None = None,
        default: LockedTarget | None = None,
        floors: Sequence[Requirement] = (),
    ) -> Solution:
        """`bounds` are those that `same-versions` adds. `default` is the default environment on the same target."""
        manifest, kept = self.manifest.narrowed(place.environment), _at(self._kept, place)
        pythons = self._pythons(manifest, place, machine, default)
        project = [Dependency(Requirement(f"{manifest.project} @ ."))] if manifest.project else []
        problem = Problem(
            target=place.target,
            machine=machine,
            manifest=manifest,
            book=self.book,
            roots=tuple(line for line in (*manifest.dependencies, *project) if line.name not in machine.without),
            python=pythons[0],
            backend=backend_for(None, "", manifest, place.target, machine),
            constraints=manifest.constraints,
            agreed=tuple((bounds or {}).values()),
            floors=tuple(floors),
            overrides=manifest.overrides,
            upgrading=self.upgrading,
            deep=self._deep,
            read_ahead=reading_ahead(),
        )
        if kept:
            moved = bool(self.upgrading & {self.book.key(direct) for direct in kept.direct})
            major = None if moved or not kept.cuda else numbers(kept.cuda)[0]
            problem = replace(problem, pins=pins_of(kept.packages, problem), preferred_cuda=major)
        offered = pins_of(default.packages, problem) if default else {}
        preferred = {key: package for key, package in offered.items() if key not in problem.pins}
        if MAIN_GROUP in manifest.groups:
            of_main = {key: package for key, package in preferred.items() if MAIN_GROUP in package.groups}
            problem = replace(problem, pins={**problem.pins, **of_main}, is_fresh=not problem.pins)
        catalog = self._catalog(place, pythons[0])
        solution = self._best(place, problem, pythons, catalog)
        if (python := solution.solver.problem.python) != catalog.python and self._has_asked_backend(solution):
            catalog.python = python
            solution = self._best(place, problem, [python], catalog)
        return sharing(solution, preferred, catalog)

    def entry(self, solution: Solution) -> LockedTarget:
        problem = solution.solver.problem
        place = Place(problem.manifest.environment, problem.target)
        catalog, kept = self._catalog(place, problem.python), _at(self._kept, place)
        target = EntryMaker(catalog, kept).target(solution)
        indexes = {file.index for file in target.files()}
        previous = _at(self._previous, place)
        has_stand_ins = (catalog.outages or catalog.unasked) and any(
            file.origin is Origin.PAGE for file in target.files()
        )
        if has_stand_ins and previous and (previous.inputs, previous.files()) == (target.inputs, target.files()):
            target = previous  # what was measured in those files can't be read again now
        unreachable = set(kept.unreachable if kept else ()) - catalog.reached | {*target.unreachable}
        for index, outage in sorted(catalog.outages.items()):
            if index == WHEELHOUSE or index in (self.sources.vendors.get(used, used) for used in indexes):
                who = describe_target(place.target, place.environment)
                self._reporter.warn(f"{outage.message}; {who} keeps the pins that it has from there")
            else:
                unreachable.add(index)
                self._reporter.warn(
                    f"the {index} index can't be reached, so the default index was used alone;"
                    " `gpulock lock -U` tries it again"
                )
                self._reporter.detail(outage.message)
        return replace(target, unreachable=tuple(sorted(unreachable)))

    def _best(self, place: Place, problem: Problem, pythons: list[str], catalog: TargetCatalog) -> Solution:
        kept = _at(self._kept, place)
        is_current = kept and not self.upgrading and kept.inputs == inputs_digest(problem.manifest, problem.machine)
        attempts: list[tuple[Solution | Failure, MovedBack | None]] = []

        def solve(problem: Problem, pythons: Sequence[str]) -> Solution | Failure:
            if is_current:
                return best_solution(problem, pythons, catalog)
            attempts.append(main_first(problem, pythons, catalog))
            return attempts[-1][0]

        if isinstance(result := solve(problem, pythons), Failure):
            from gpulock.solve.explain.refusal import refusal

            error = refusal(result, pythons, with_hints=self.gives_hints)
            error.details += tuple(
                f"{each.message}, so its builds were not considered" for each in catalog.outages.values()
            )
            error.details += tuple(
                f"GPULOCK_VENDOR_INDEXES is off, so the {name} index was not asked" for name in sorted(catalog.unasked)
            )
            error.details += tuple(remarks_on_failure(result))
            raise error
        self.mended[place] = mended = with_bounds(problem, pythons, result, solve)
        self.moved_back[place] = next((moved for each, moved in attempts if each is mended.solution), None)
        return mended.solution

    def _has_asked_backend(self, solution: Solution) -> bool:
        return any(solution.prepared(each).metadata.origin == "backend" for each in solution.candidates.values())

    def _catalog(self, place: Place, python: str) -> TargetCatalog:
        if place not in self._catalogs:
            previous, kept = _at(self._previous, place), _at(self._kept, place)
            self._catalogs[place] = TargetCatalog(self.sources, python, previous, kept)
        self._catalogs[place].python = python
        return self._catalogs[place]

    def _own_cutoffs(self) -> dict[str, datetime]:
        """A family's date holds for each member that has none."""
        dated = {name: each.exclude_newer for name, each in self.manifest.packages.items() if each.exclude_newer}
        families = (family for name in dated if (family := self.book.family(name)) and family.name == name)
        return {member: dated[family.name] for family in families for member in family.members} | dated

    def _less_upgrades(self, target: LockedTarget) -> LockedTarget:
        packages = tuple(each for each in target.packages if self.book.key(each.name) not in self.upgrading)
        return replace(target, packages=packages)

    def _pythons(self, manifest: Manifest, place: Place, machine: Machine, default: LockedTarget | None) -> list[str]:
        """The locked one, then the default environment's, then those at hand, then the newest."""
        allowed = pythons_in(allowed_pythons(manifest, machine))
        if not allowed:
            asked = [
                f"{who} asks for {text}"
                for who, text in (("it", machine.python), ("the manifest", manifest.python))
                if text
            ]
            hint = "gpulock makes environments for CPython 3.6 and later"
            who = describe_target(place.target, place.environment)
            raise GpulockError(f"no Python suits {who}: {', and '.join(asked)}", hints=[hint])
        if len(allowed) == 1:
            return allowed
        from gpulock.probe.interpreters import installed_interpreters

        previous = (
            _at(self._previous, place) or default or next(iter(self._kept.targets_of(place.environment).values()), None)
        )
        installed = {dotted(numbers(each.version)[:2]) for each in installed_interpreters()}
        first = [previous.python if previous else "", _running_python()]
        return sorted(allowed, key=lambda python: ([python != each for each in first], python not in installed))

    def _ask_backend(self, package: Package, static: Metadata, python: str) -> Metadata:
        """Each interpreter's answer is its own, so that it is all one which target asks first."""
        from gpulock.locking.pep517 import ask_backend, interpreter_for

        interpreter = self._interpreters.get(python, lambda: interpreter_for(python))

        def ask() -> Metadata:
            with self._asking.setdefault(package.name, RLock()):  # a backend may write into its folder
                return ask_backend(self.sources, self.book, interpreter, package, static)

        return self._answers.get((package.name, package.file, package.source, interpreter.path), ask)


def _at(lock: Lock, place: Place) -> LockedTarget | None:
    return lock.targets_of(place.environment).get(place.target)


def _running_python() -> str:
    return dotted(sys.version_info[:2])
