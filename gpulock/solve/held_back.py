"""Why a solution holds this release of a package, and nothing newer."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from packaging.version import Version

from gpulock.solve import ranges
from gpulock.solve.explain import Explainer, describe
from gpulock.solve.nodes import HARDWARE, Candidate, Node, Want
from gpulock.solve.solver import Solution


@dataclass(frozen=True)
class HeldBack:
    releases: str  # such as "torch 2.11.0 to 2.16.0"
    newest: str
    reason: str
    by_machine: bool  # the target's hardware, platform or Python is the cause, not a requirement
    spares_compiling: bool = False


@dataclass(frozen=True)
class _Reason:
    text: str
    by_machine: bool
    signature: Hashable


class Reasons:
    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        self._explainer = Explainer(solution.solver)
        self._demands: dict[str, list[tuple[Node | None, Want]]] = {}
        for parent, want in solution.demands():
            self._demands.setdefault(want.key, []).append((parent, want))

    def held_back(self, key: str, *, asked_only: bool = False) -> list[HeldBack]:
        """Newest first. With `asked_only`, releases outside the manifest's own range are left out."""
        solver, chosen = self._solution.solver, self._solution.candidates[key]
        demands = self._demands[key]
        wants = [want for parent, want in demands if (parent is None and asked_only) or want.url]
        named = {want.name for _, want in demands if want.kind == "package"}
        wants += [Want(key, name, name=name, accepted=self._accepted(key, name)) for name in named]
        newer = []
        for candidate, rejection in solver.selection.offers(key, wants, solver.shelves.has_asked_vendor(key)):
            if Version(candidate.version.public) <= Version(chosen.version.public):
                break
            if rejection:
                by_machine = rejection.kind in (*HARDWARE, "platform", "python")
                newer.append((candidate, _Reason(rejection.text, by_machine, rejection.text)))
            else:
                newer.append((candidate, self._why_not(candidate, demands)))
        groups = ranges.merged(_nearest_misses(newer, chosen), lambda reason: reason.signature)
        return [
            HeldBack(
                ranges.label(group),
                group[0].version.public,
                reason.text,
                reason.by_machine,
                reason.signature == "source",
            )
            for group, reason in groups
        ]

    def chains(self, key: str) -> list[list[str]]:
        """For each package that requires this one, a shortest path from the manifest."""
        chains = [self._chain(parent, want) for parent, want in self._demands[key] if want.kind != "choice"]
        return sorted({tuple(chain): chain for chain in chains}.values(), key=len)

    def _chain(self, parent: Node | None, want: Want) -> list[str]:
        paths: list[tuple[Node | None, list[str]]] = [(parent, [f"{parent or 'the manifest'} {describe(want)}"])]
        seen = {want.key}
        for node, steps in paths:
            if node is None:
                return steps
            for above, demand in self._demands[node.key] if node.key not in seen else ():
                if demand.kind != "bound":
                    paths.append((above, [f"{above or 'the manifest'} {describe(demand)}", *steps]))
            seen.add(node.key)
        return paths[0][1]

    def _accepted(self, key: str, name: str) -> frozenset[str]:
        family = self._solution.solver.problem.book.family(key)
        return frozenset(family.members if family and name == key else [name, self._solution.candidates[key].name])

    def _why_not(self, candidate: Candidate, demands: list[tuple[Node | None, Want]]) -> _Reason:
        solver = self._solution.solver
        for parent, want in demands:
            if not want.accepts(candidate):
                return _Reason(f"is ruled out: {parent or 'the manifest'} {describe(want)}", False, want)
        if lesson := solver.search.known_failure(candidate):
            explainer, cause = self._explainer, lesson[1]
            return _Reason(explainer.brief(cause, candidate), explainer.is_hardware(cause), explainer.signature(cause))
        if candidate.last_resort:
            return _Reason(f"has no wheel for {solver.problem.target}, and would have to be compiled", True, "source")
        if candidate.key in solver.problem.pins:
            return _Reason(f"is newer than the pin; `gpulock lock -P {candidate.key}` may take it", False, "pin")
        return _Reason("has no wheel, and an older release has one", False, "wheel")


def _nearest_misses(newer: list[tuple[Candidate, _Reason]], chosen: Candidate) -> list[tuple[Candidate, _Reason]]:
    """Of each version's variants, the one most like the chosen: the others' faults are beside the point."""
    best: dict[str, tuple[Candidate, _Reason]] = {}
    likeness = sorted(
        newer,
        key=lambda entry: (
            entry[0].name != chosen.name,
            entry[0].flavour != chosen.flavour,
            entry[0].cuda[:1] != chosen.cuda[:1],
        ),
    )
    for entry in likeness:
        best.setdefault(entry[0].version.public, entry)
    return list(best.values())
