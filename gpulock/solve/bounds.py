"""Finding the bounds that packages fail to declare, and solving again with them.

In order of strength: what an extra that nobody asked for says, what a package imports, and the time of a release.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from msgspec import Struct
from packaging.requirements import Requirement as Pep508
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpulock.base.values import replace
from gpulock.solve.escapes import missing_caps
from gpulock.solve.explain.wording import format_range
from gpulock.solve.imported import Importers
from gpulock.solve.nodes import Bound, Source
from gpulock.solve.problem import Problem
from gpulock.solve.solver import Failure, SearchTooLong, Solution
from gpulock.solve.timeline import Timeline, contemporaries

_MAX_ROUNDS = 12
_MAX_ATTEMPTS = 3000
_FOR_ITS_DEVELOPERS = re.compile(r"test|doc|dev|lint|bench|example|quality|typ(e|ing)|build|^ci$")
_LONGEST_ABBREVIATION = 3
Solve = Callable[[Problem, Sequence[str]], Solution | Failure]
Look = Callable[[Solution], Iterable[object]]


class Mended(Struct, frozen=True):
    solution: Solution
    added: tuple[str, ...] = ()  # to be told once
    unmet: tuple[str, ...] = ()  # to be warned of


def with_bounds(problem: Problem, pythons: Sequence[str], first: Solution, solve: Solve) -> Mended:
    """A bound that can't be met leaves the solution as it was, since nothing here was run to prove it."""
    solution, unmet = first, {}
    seen: set[Bound] = set()
    for _ in range(_MAX_ROUNDS):
        timeline = Timeline(solution)
        if not (found := _next_bounds(timeline, seen)):
            break
        seen.update(found)
        for bound in (each for each in found if _is_locked_in(problem, solution, each)):
            upgrade = f"`gpulock lock -P {bound.key if bound.extra else bound.line.name}` mends that"
            unmet[bound] = f"{_said(solution, bound)}, but the lock pins {_target(solution, bound)}; {upgrade}"
        found = [bound for bound in found if bound not in unmet]
        if found and (result := _trying(problem, pythons, solution, found, solve)):
            solution = result
            continue
        for bound in found:
            if len(found) > 1 and (result := _trying(problem, pythons, solution, [bound], solve)):
                solution = result
            elif bound.source is not Source.TIME and bound.key in solution.candidates:
                why = f"no wheels for Python {_python(solution)} allow for that beside the rest"
                unmet[bound] = f"{_said(solution, bound)}; it may fail, since {why}"
    kept = (each for each in solution.solver.problem.bounds if each.installs and _is_in_force(solution, each))
    added = (each for each in kept if _key(problem, each) not in problem.pins or each.key not in problem.pins)
    broken = (bound for bound in unmet if _is_in_force(solution, bound) and _is_broken(solution, bound))
    return Mended(
        solution,
        tuple({bound.line.name: f"Adding {bound.line}: {_said(solution, bound)}" for bound in added}.values()),
        tuple({(bound.key, _key(problem, bound)): unmet[bound] for bound in reversed([*broken])}.values())[::-1],
    )


def reading_ahead() -> Callable[[Solution], None]:
    """Looks for bounds in the background, so that the files that show them arrive together and not in turn.

    Only in the first result: most later ones are thrown away, and differ in few files.
    """
    looks: list[Look] = [
        missing_caps,
        lambda each: _from_extras(Timeline(each)),
        lambda each: _from_files(Timeline(each), set()),
    ]

    def start(solution: Solution) -> None:
        while looks:
            solution.solver.listings.catalog.in_background(partial(_exhaust, looks.pop(), solution))

    return start


def _exhaust(look: Look, solution: Solution) -> list[object]:
    return list(look(solution))


def _next_bounds(timeline: Timeline, seen: set[Bound]) -> list[Bound]:
    return [bound for bound in _from_extras(timeline) if bound not in seen] or _from_files(timeline, seen)


def _from_files(timeline: Timeline, seen: set[Bound]) -> list[Bound]:
    """From their imports, or else their dates."""
    problem = timeline.problem
    evident = {_key(problem, each) for each in problem.bounds if each.source is Source.IMPORT and not each.installs}
    dated = [each for each in contemporaries(timeline, evident) if each not in seen]
    importers = Importers(timeline)
    imported = (*importers.bounds(leaving={_key(problem, bound) for bound in dated}), *importers.ceilings())
    return [bound for bound in dict.fromkeys(imported) if bound not in seen] or dated


def _trying(
    problem: Problem, pythons: Sequence[str], before: Solution, bounds: Sequence[Bound], solve: Solve
) -> Solution | None:
    """No bound is worth compiling what others get as a wheel, and a weak one moves nothing that is named."""
    earlier, is_preference = before.solver.problem, bounds[0].source is Source.TIME
    bounded = replace(
        problem,
        bounds=(*earlier.bounds, *bounds),
        measurements=before.measurements,
        costs=earlier.costs,
        escape_rules=earlier.escape_rules,
        on_cpu=earlier.on_cpu,
        max_attempts=_MAX_ATTEMPTS,
    )
    with suppress(SearchTooLong):
        result = solve(bounded, [_python(before)] if is_preference else pythons)
        if isinstance(result, Failure) or not _compiled(result) <= _compiled(before):
            return None
        if not any(bound.source is Source.TIME or bound.is_idle for bound in bounds):
            return result
        named = before.direct()
        fixed = (
            each
            for key, each in before.candidates.items()
            if key in named or (is_preference and problem.is_pinned(each))
        )
        stay = all(result.candidates.get(each.key, each).version == each.version for each in fixed)
        # An extra's range that is broken only now would move its owner in the next round.
        owners, known = ({bound.key for bound in _from_extras(Timeline(each))} for each in (result, before))
        return result if stay and named.keys().isdisjoint(owners - known) else None
    return None


def _from_extras(timeline: Timeline) -> Iterator[Bound]:
    solution, book = timeline.solution, timeline.problem.book
    chosen, direct = solution.candidates, solution.direct()
    frameworks = list(filter(book.is_framework, chosen))

    @cache
    def named_by(extra: str) -> set[str]:
        names = {book.key(extra), *(each for each in frameworks if _is_named_for(extra, each))}
        names |= {each + extra for each in frameworks}  # `vision` for torchvision
        return set() if _FOR_ITS_DEVELOPERS.search(extra) else {name for name in names if name in chosen}

    for key, owner in chosen.items():
        prepared = solution.prepared(owner)
        asked = {*solution.extras.get(key, ()), *(extra for rule in prepared.facts.rules for extra in rule.extras)}
        for extra in sorted(prepared.metadata.extras - asked):
            if not (namesakes := named_by(extra) - {key}) or not timeline.is_open(key):
                continue
            lines = solution.solver.dependencies.lines_of(prepared.metadata, extra)
            by_key = {book.key(canonicalize_name(line.name)): line for line in lines}
            if not namesakes & by_key.keys():
                continue
            for other in (each for each in by_key if each in chosen and each != key and timeline.is_open(each)):
                line, version = by_key[other], chosen[other].version
                unmet = [each for each in line.specifier if not each.contains(version, prereleases=True)]
                if any(each.operator in (">", ">=") for each in unmet):
                    evidence = f"asks for {line.name}{format_range(line.specifier)} under its extra `{extra}`"
                    yield Bound(
                        key, owner.version, Pep508(f"{line.name}{line.specifier}"), evidence, Source.EXTRA, extra=extra
                    )
                elif unmet and key in direct:
                    cap = f"{line.name}{format_range(SpecifierSet(','.join(map(str, unmet))))}"
                    yield Bound(
                        key, owner.version, Pep508(cap), f"asks for {cap} under its extra `{extra}`", Source.EXTRA
                    )
            absent = {each.replace("-", "_") for each in by_key.keys() - chosen.keys()}
            if absent and key in direct and key in timeline.listed and namesakes & by_key.keys() & {*frameworks}:
                needed = sorted(absent.intersection(timeline.evidence.imports(owner.file).insisted))
                if needed:
                    evidence = f"can't be imported without {needed[0]}"
                    yield Bound(key, owner.version, Pep508(f"{owner.name}[{extra}]"), evidence, Source.EXTRA, True)


def _is_named_for(extra: str, framework: str) -> bool:
    """As `pytorch` is for torch, and `tf` for tensorflow."""
    is_short = 1 < len(extra) <= _LONGEST_ABBREVIATION and extra[0] == framework[0]
    return extra == f"py{framework}" or (is_short and bool(re.match(".*".join(extra), framework)))


def _is_locked_in(problem: Problem, solution: Solution, bound: Bound) -> bool:
    """Whether both sides are as the lock has them. A relock keeps its pins, even wrong ones."""
    both = (solution.candidates.get(key) for key in (bound.key, _key(problem, bound)))
    return problem.keeps_choices and not bound.installs and all(each and problem.is_pinned(each) for each in both)


def _is_in_force(solution: Solution, bound: Bound) -> bool:
    return bound.key in solution.candidates and solution.candidates[bound.key].version == bound.version


def _is_broken(solution: Solution, bound: Bound) -> bool:
    target = solution.candidates.get(_key(solution.solver.problem, bound))
    return bound.installs or bool(target and not bound.line.specifier.contains(target.version, prereleases=True))


def _key(problem: Problem, bound: Bound) -> str:
    return problem.book.key(canonicalize_name(bound.line.name))


def _said(solution: Solution, bound: Bound) -> str:
    return f"{solution.candidates[bound.key].name} {bound.version} {bound.evidence}"


def _target(solution: Solution, bound: Bound) -> str:
    return str(solution.candidates[_key(solution.solver.problem, bound)])


def _compiled(solution: Solution) -> set[str]:
    return {key for key, candidate in solution.candidates.items() if candidate.last_resort}


def _python(solution: Solution) -> str:
    return solution.solver.problem.python
