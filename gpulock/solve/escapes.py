"""Ways out that satisfy every declared requirement and still give a worse lock, and how each is closed.

A result is looked over for them, and solved again with a rule against each that was taken.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from itertools import takewhile

from msgspec import Struct
from packaging.requirements import Requirement as Pep508
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpulock.base.values import replace
from gpulock.compat.distributions import IndexFile, Metadata, UnusableMetadata
from gpulock.compat.facts import stated_backends
from gpulock.lockfile.model import Origin
from gpulock.recipes.conditions import Condition
from gpulock.recipes.rules import Rule
from gpulock.solve.evaluator import Release
from gpulock.solve.explain.dead_ends import Explainer
from gpulock.solve.nodes import Candidate, Extra, Requirement
from gpulock.solve.problem import Problem
from gpulock.solve.solver import Failure, SearchTooLong, Solution, Solver

Solve = Callable[[Problem], Solution | Failure]
_ROUNDS = 5
_MAX_HELPERS = 3
# How much newer a direct dependency, or the helper itself, must become for a helper to do without the GPU.
_DIRECT_GAIN, _OWN_GAIN = timedelta(days=365), timedelta(days=2 * 365)


class _Escape(Struct, frozen=True):
    key: str
    rule: Rule
    is_binding: bool  # a refusal is better than this escape


def without_escapes(problem: Problem, solve: Solve) -> Solution | Failure:
    spared = {key for key, pin in problem.pins.items() if pin.backend == "cpu"} - _named(problem)
    problem = replace(problem, on_cpu=problem.on_cpu | spared)
    problem, result = _sparing_helpers(problem, solve(problem), solve)
    for _ in range(_ROUNDS):
        if isinstance(result, Failure) or not (escapes := [*_lost_extras(result)] or [*missing_caps(result)]):
            break
        problem = replace(problem, measurements=result.measurements)
        closed = solve(_closing(problem, escapes))
        if isinstance(closed, Failure):
            binding = [each for each in escapes if each.is_binding]
            return closed if binding == escapes else solve(_closing(problem, binding)) if binding else result
        problem, result = _closing(problem, escapes), closed
    return result


def _closing(problem: Problem, escapes: Sequence[_Escape]) -> Problem:
    rules = dict(problem.escape_rules)
    for each in escapes:
        rules[each.key] = (*rules.get(each.key, ()), each.rule)
    return replace(problem, escape_rules=rules)


def _up_to(candidate: Candidate) -> Condition:
    return Condition(version=(SpecifierSet(f"<={candidate.version.public}"),))


def _newer(solver: Solver, chosen: Candidate, asked: Sequence[Requirement] = ()) -> list[Release]:
    """Oldest first. They are not evaluated here, since few are looked at."""
    named = replace(solver.dependencies.any_release(chosen.key), name=chosen.name)
    releases = solver.finder.allowed_releases(chosen.key, [named, *asked], with_vendor=False)
    later = takewhile(lambda release: Version(release.version.public) > Version(chosen.version.public), releases)
    return [*later][::-1]


def _metadata(solver: Solver, file: IndexFile) -> Metadata | None:
    """Of wheels alone: an sdist would have to be downloaded."""
    with suppress(UnusableMetadata):
        if file.is_wheel:
            return solver.listings.catalog.metadata(file, may_run_backend=False)
    return None


def _lost_extras(solution: Solution) -> Iterator[_Escape]:
    """A release from before an extra meets any request for it, by installing nothing."""
    solver = solution.solver
    for parent, requirement in solution.demands():
        if not isinstance(extra := solution.chosen[requirement.key], Extra) or solver.problem.is_pinned(extra.base):
            continue
        base = solution.prepared(extra.base)
        if extra.name in base.metadata.extras or solver.dependencies.extra_rules(base, extra.name):
            continue
        lines = solution.requirements_of(parent) if parent else solver.root_requirements
        asked = [each for each in lines if each.key == extra.base.key]
        newer = (release.candidates[0] for release in reversed(_newer(solver, extra.base, asked)))
        usable = next((each for each in newer if not each.rejection and each.file.yanked is None), None)
        if usable and (newest := _metadata(solver, usable.file)) and extra.name in newest.extras:
            why = f"It has no extra `{extra.name}`, which later releases have and {parent or 'the manifest'} asks for."
            yield _Escape(extra.base.key, Rule(why, _up_to(extra.base), refuse=True), parent is None)


def missing_caps(solution: Solution) -> Iterator[_Escape]:
    """A release can't have capped what came out after it, so the caps of its successors hold for it too."""
    solver, problem = solution.solver, solution.solver.problem
    cases = [
        (chosen, later, [each.file for each in _telling(solver, chosen, list(later.values()))])
        for chosen, later in _with_later_dependencies(solution)
    ]
    for successor in (each for _, _, successors in cases for each in successors):
        solver.listings.catalog.in_background(partial(_metadata, solver, successor))
    for chosen, later, successors in cases:
        for successor in successors:
            metadata = _metadata(solver, successor)
            for line in filter(solver.dependencies.applies, metadata.may_require(()) if metadata else ()):
                other = problem.book.key(canonicalize_name(line.name))
                if other in later and (cap := _cap(line, later[other].version)) and not _is_lifted(problem, other):
                    why = f"Its successor {successor.version} has this cap, and {later.pop(other)} came out after it."
                    rule = Rule(why, _up_to(chosen), constrains=(cap,))
                    yield _Escape(chosen.key, rule, _was_fallen_back_on(solver, chosen))


def _with_later_dependencies(solution: Solution) -> Iterator[tuple[Candidate, dict[str, Candidate]]]:
    """Each direct or fallen-back-on release, with its dependencies that came out after it and are free to move."""
    solver, direct, problem = solution.solver, solution.direct(), solution.solver.problem
    for key, chosen in solution.candidates.items():
        if not (released := chosen.file.uploaded) or chosen.facts.is_cuda_library or not problem.settings(key).rules:
            continue
        later = {
            other: candidate
            for other in solution.edges[key]
            if ((candidate := solution.candidates[other]).file.uploaded or released) > released
            and not (problem.is_pinned(candidate) and problem.is_pinned(chosen))
            and not candidate.facts.is_cuda_library
        }
        if not later or not (key in direct or _was_fallen_back_on(solver, chosen)):
            continue
        is_free = not any(each.key == key and each.specifier for each in solver.root_requirements)
        if later := {other: each for other, each in later.items() if is_free or other not in direct}:
            yield chosen, later


def _was_fallen_back_on(solver: Solver, chosen: Candidate) -> bool:
    tried = (node for node in solver.search.learned if isinstance(node, Candidate) and node.key == chosen.key)
    return any(node.version > chosen.version for node in tried)


def _is_lifted(problem: Problem, key: str) -> bool:
    return any(problem.book.key(canonicalize_name(line.name)) == key for line in problem.overrides)


def _telling(solver: Solver, chosen: Candidate, dependencies: Sequence[Candidate]) -> list[Release]:
    """The next release, and those that were current when a dependency's major, and the last dependency, came out."""
    successors = _newer(solver, chosen)
    dates = [date for each in dependencies if (date := each.file.uploaded)]
    if not (successors and dates and chosen.file.uploaded):
        return []
    majors = (date for each in dependencies if (date := _start_of_major(solver, each)) and date > chosen.file.uploaded)
    kept = [each for each in successors if each.files[0].yanked is None]
    current = (bisect_right(kept, date, key=lambda each: each.uploaded or date) for date in (*majors, max(dates)))
    return [kept[place] for place in sorted({0, *(max(end - 1, 0) for end in current)})] if kept else []


def _start_of_major(solver: Solver, candidate: Candidate) -> datetime | None:
    releases = solver.listings.releases((candidate.name,)) if candidate.file.origin is not Origin.DIRECT else ()
    end = bisect_right(releases, -candidate.version.major, key=lambda each: -each.version.major)
    return releases[end - 1].uploaded if end else None


def _cap(line: Pep508, version: Version) -> Pep508 | None:
    """The upper bound by which the line rules out this version. An exact pin says only what was tested."""
    caps = [each for each in line.specifier if each.operator in ("<", "<=") and not each.contains(version, True)]
    return Pep508(f"{line.name}{caps[0]}") if caps else None


def _sparing_helpers(problem: Problem, result: Solution | Failure, solve: Solve) -> tuple[Problem, Solution | Failure]:
    """An indirect dependency stays on the CPU where its GPU form would cost years, or the whole lock."""
    for key in _helpers(result)[:_MAX_HELPERS]:
        read = result.solver.problem.measurements if isinstance(result, Failure) else result.measurements
        spared = replace(problem, on_cpu=problem.on_cpu | {key}, measurements=read)
        with suppress(SearchTooLong):
            other = solve(spared)
            if isinstance(other, Solution) and (isinstance(result, Failure) or _is_much_newer(other, result, key)):
                return spared, other
    return problem, result


def _helpers(result: Solution | Failure) -> list[str]:
    solver, problem = result.solver, result.solver.problem
    if problem.backend == "cpu" or problem.role != "run":
        return []
    if isinstance(result, Failure):
        keys = sorted(filter(None, Explainer(solver).involved(result.dead_end)))
    else:
        keys = [
            key for key, each in result.candidates.items() if each.facts.gpu_backend and not problem.is_pinned(each)
        ]
    own = _named(problem) | problem.on_cpu
    keys = [key for key in keys if key not in own and _has_cpu_form(solver, key)]
    if keys and isinstance(result, Solution):
        is_behind = any(_behind(solver, result.candidates[key]) > _DIRECT_GAIN for key in result.direct())
        least = timedelta() if is_behind else _OWN_GAIN  # one that has its newest release holds nothing back
        keys = [key for key in keys if _behind(solver, result.candidates[key]) > least]
    return sorted(keys, key=lambda key: not problem.book.family(key))


def _named(problem: Problem) -> set[str]:
    """The user's own choices, which keep the GPU."""
    names = (*(root.name for root in problem.roots), *stated_backends(problem.manifest, problem.roots))
    return set(map(problem.book.key, names))


def _has_cpu_form(solver: Solver, key: str) -> bool:
    """A distribution of its own for the CPU, or kernels in a library that loads without CUDA and without torch."""
    book = solver.problem.book
    if book.is_framework(key) or book.is_cuda_library(key):
        return False
    if book.family(key):
        return any(rule.cpu_only for recipe in book.about(key) for rule in recipe.rules)
    offers = solver.finder.offers(key, [solver.dependencies.any_release(key)], with_vendor=False)
    facts = next((each.facts for each, _ in offers if each.facts.kernels), None)
    return facts is not None and not facts.links_cuda and not facts.links_torch


def _behind(solver: Solver, chosen: Candidate) -> timedelta:
    asked = [each for each in solver.root_requirements if each.key == chosen.key]
    newer = _newer(solver, chosen, asked)
    return _between(chosen, newer[-1].candidates[0]) if newer else timedelta()


def _between(old: Candidate, new: Candidate) -> timedelta:
    return new.file.uploaded - old.file.uploaded if old.file.uploaded and new.file.uploaded else timedelta()


def _is_much_newer(new: Solution, old: Solution, helper: str) -> bool:
    gains = {key: _between(each, new.candidates.get(key, each)) for key, each in old.candidates.items()}
    direct = [gains[key] for key in old.direct()]
    return min(direct) >= timedelta() and (max(direct) > _DIRECT_GAIN or gains[helper] > _OWN_GAIN)
