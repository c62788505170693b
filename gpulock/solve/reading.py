"""Solve, read what was chosen, and solve again if that showed anything. Only chosen files are ever read."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from gpulock.base.values import replace
from gpulock.compat import fitness
from gpulock.compat.distributions import IndexFile
from gpulock.compat.facts import implied_cuda
from gpulock.compat.measurement import Depth, Measurement
from gpulock.hardware.machine import Machine
from gpulock.lockfile.model import Origin
from gpulock.recipes.conditions import Condition, cuda_in, parse_range
from gpulock.recipes.rules import Rule
from gpulock.solve.nodes import Candidate
from gpulock.solve.problem import Problem
from gpulock.solve.solver import Failure, SearchTooLong, Solution

MAX_ROUNDS = 100
_LARGE = 60_000_000  # bytes
_WHOLE_EACH, _WHOLE_IN_ALL = 400_000_000, 1_000_000_000  # for the wheels of one solve that a sample left in doubt
_CUDA_EXTRA = re.compile(r"cu(da)?-?[0-9]{2}x?")


def solve_reading(problem: Problem, solve: Callable[[Problem], Solution | Failure]) -> Solution | Failure:
    """What was read is kept in the problem, never taken from the cache at large, so every machine does the same."""
    read_whole: set[IndexFile] = set()
    for _ in range(MAX_ROUNDS):
        result = solve(problem)
        if isinstance(result, Failure):
            return result
        if problem.read_ahead:
            problem.read_ahead(result)
        read = _measure(result, _worth_reading(result))
        telling = [candidate for candidate, measurement in read.items() if _matters(result, candidate, measurement)]
        rules = dict(_extras_with_cuda(result))
        measurements = {**problem.measurements, **{candidate.file: each for candidate, each in read.items()}}
        if not telling and not rules:
            result = replace(result, measurements=measurements)
            # What costs most waits until all else has settled, since it may go with what is yet to be rejected.
            if not (read := _measure(result, _unread(result)) if problem.deep else _read_on(result, read_whole)):
                return result
            telling = list(read)
            measurements |= {candidate.file: each for candidate, each in read.items()}
        problem = replace(problem, measurements=measurements, found_rules={**problem.found_rules, **rules})
    name = telling[0].name if telling else next(iter(rules))
    raise SearchTooLong(
        f"gave up on target `{problem.target}` at the limit of {MAX_ROUNDS} rounds of reading wheels that don't fit",
        hints=[f"give `{name}` a lower bound"],
    )


def _measure(solution: Solution, candidates: Iterable[Candidate]) -> dict[Candidate, Measurement]:
    problem, catalog = solution.solver.problem, solution.solver.listings.catalog
    readers = {}
    for candidate in candidates:
        requires, named = solution.prepared(candidate).metadata.requires, candidate.facts.context.demanded
        deep = problem.deep and not candidate.facts.is_cuda_library  # of those, only the symbols decide anything
        readers[candidate] = partial(catalog.measure, candidate.file, deep, requires=requires, named=named)
        if not candidate.file.name.endswith("-any.whl"):
            catalog.in_background(readers[candidate])
    measured = {candidate: read() for candidate, read in readers.items()}
    for candidate, measurement in measured.items():
        lacks_symbols = problem.deep and not all(part.links_known for part in measurement.parts())
        if lacks_symbols or (candidate.file.origin is Origin.PAGE and _leaves_doubt(measurement, problem.machine)):
            measured[candidate] = catalog.measure(candidate.file, True, requires=(), named=True)
    return measured


def _leaves_doubt(measurement: Measurement, machine: Machine) -> bool:
    """A label can't fill in for what a sample didn't show, and hashing such a wheel downloads all of it anyway."""
    parts = (*measurement.parts(required=True), *measurement.gpu_parts)
    reaches = (measurement.reach(gpu.capability) for gpu in machine.gpus if gpu.backend == "cuda")
    is_sampled = not all(part.code.complete for part in parts)
    return not all(part.links_known for part in parts) or any(
        not each.certain if each else is_sampled for each in reaches
    )


def _read_on(solution: Solution, done: set[IndexFile]) -> dict[Candidate, Measurement]:
    """All of each wheel that would otherwise be named as unverified, while the budget lasts. Adds them to `done`."""
    catalog, read = solution.solver.listings.catalog, {}
    for candidate in solution.candidates.values():
        file, facts = candidate.file, solution.facts(candidate)
        if file in done or not facts.measurement or facts.measurement.depth is not Depth.HEADS:
            continue
        left = min(_WHOLE_EACH, _WHOLE_IN_ALL - sum(each.size or 0 for each in done))
        if file.size and file.size <= left and fitness.is_in_doubt(facts):
            done.add(file)
            if (whole := catalog.measure(file, True, requires=(), named=True)).depth is Depth.WHOLE:
                read[candidate] = whole
    return read


def _worth_reading(solution: Solution) -> Iterator[Candidate]:
    """Not the gigabytes that a recipe answers for: CUDA, a framework, and the parts that it pins."""
    problem = solution.solver.problem
    parts = {
        requirement.key
        for key, candidate in solution.candidates.items()
        for requirement in (solution.requirements_of(candidate) if problem.book.is_framework(key) else ())
        if requirement.specifier
    }
    for candidate in _unread(solution):
        facts, is_large = solution.prepared(candidate).facts, (candidate.file.size or _LARGE) >= _LARGE
        is_answered_for = facts.is_cuda_library or (is_large and (candidate.key in parts or facts.code or facts.gfx))
        is_answered_for = is_answered_for and candidate.file.origin is not Origin.PAGE  # its label is only a claim
        if not is_answered_for and (problem.deep or not facts.measurement):
            yield candidate


def _unread(solution: Solution) -> Iterator[Candidate]:
    problem = solution.solver.problem
    for candidate in solution.candidates.values():
        is_read = candidate.file in problem.measurements or candidate.file in solution.measurements
        if candidate.file.is_wheel and not is_read and problem.settings(candidate.name).rules:
            yield candidate


def _matters(solution: Solution, candidate: Candidate, measurement: Measurement) -> bool:
    """Most wheels show nothing that could change the result, and solving again would double the time of a lock."""
    facts = replace(solution.prepared(candidate).facts, measurement=measurement)
    if facts.is_placeholder or fitness.system_rejection(facts, "") or facts.system_libraries:
        return True
    if measurement.depth >= Depth.HEADS and (facts.is_gpu_build or facts.links_torch or measurement.gpu_parts):
        return True
    return solution.solver.finder.follows_measured_rejection(candidate)


def _extras_with_cuda(solution: Solution) -> Iterator[tuple[str, tuple[Rule, ...]]]:
    """A package that the manifest names, and that leaves CUDA to extras such as `cu12`, gets the one that fits."""
    problem = solution.solver.problem
    for key, candidate in ((key, solution.candidates[key]) for key in solution.direct()):
        prepared = solution.prepared(candidate)
        facts, metadata = prepared.facts, prepared.metadata
        offered = {
            cuda_in(extra.replace("-", "")): extra for extra in sorted(metadata.extras) if _CUDA_EXTRA.fullmatch(extra)
        }
        is_found = any(rule.when.holds_for_release(key, candidate.version) for rule in problem.found_rules.get(key, ()))
        if not offered or is_found or facts.context.backend != "cuda" or not candidate.file.is_wheel:
            continue
        is_settled = {*offered.values()} & solution.extras.get(key, set()) or any(rule.extras for rule in facts.rules)
        always = filter(solution.solver.dependencies.applies, metadata.may_require(()))
        if is_settled or not problem.settings(key).rules or implied_cuda(always, facts.context, problem.book):
            continue
        why = "It leaves CUDA's libraries to an extra for each version."
        # An older release can't escape by lacking the extra. A newer one may require its libraries outright.
        so_far = Condition(version=(parse_range(f"<={candidate.version.public}"),))
        choice = () if facts.cuda else (Rule(why, so_far, cuda=tuple(sorted(offered, reverse=True))),)
        when = {cuda: replace(so_far, cuda=(parse_range(str(cuda[0])),)) for cuda in offered}
        yield key, (*choice, *(Rule(why, when[cuda], extras=(extra,)) for cuda, extra in offered.items()))
