"""Which backend each package is solved for."""

from __future__ import annotations

from dataclasses import replace

from packaging.requirements import Requirement

from gpulock.errors import GpulockError
from gpulock.hardware.machine import Machine
from gpulock.manifest.model import Dependency, Manifest
from gpulock.solve.problem import Catalog, Problem
from gpulock.solve.solver import Solution, Solver


def backend_for(demand: str | None, who: str, manifest: Manifest, target: str, machine: Machine) -> str:
    """A target's own backend wins, then the package's (`demand`), then the manifest's."""
    backend = machine.backend or demand or manifest.backend
    if backend == "auto":
        return machine.gpu_backend
    if backend in ("cpu", machine.gpu_backend):
        return backend
    asker = "it" if machine.backend else who if demand else "the manifest"
    example = "A100" if backend == "cuda" else "MI250X"
    if target in manifest.targets:
        hint = f'under [targets.{target}], write `gpu = "{example}"` (its real GPU) or `backend = "cpu"`'
    else:
        hint = f'lock for a machine that has one: add `[targets.NAME]` with `gpu = "{example}"` to the manifest'
    has = f"has {machine.gpus[0]}" if machine.gpus else "has no GPU"
    subject = f"target `{target}`" if target in manifest.targets else "this machine"
    raise GpulockError(f"{subject} {has}, but {asker} demands backend={backend}", hints=[hint])


def with_backends(problem: Problem, catalog: Catalog) -> Problem:
    """A package's backend holds for what it pulls in. What both a GPU and a CPU package pull in is for the GPU."""
    manifest, book = problem.manifest, problem.book
    stated = {name: each.backend for name, each in manifest.packages.items() if each.backend}
    stated |= {root.name: root.backend for root in problem.roots if root.backend}
    own = {
        book.key(name): backend_for(demand, f"`{name}`", manifest, problem.target, problem.machine)
        for name, demand in stated.items()
    }
    if all(backend == problem.backend for backend in own.values()):
        return problem
    (other,) = set(own.values()) - {problem.backend}
    roots = {book.key(root.name): root for root in problem.roots}
    fixed = dict.fromkeys(roots, problem.backend) | own

    def pulled_in(keys: list[str], backend: str) -> set[str]:
        lines = tuple(roots.get(key) or Dependency(Requirement(key)) for key in keys)
        result = Solver(replace(problem, roots=lines, backend=backend, backends=fixed), catalog).solve()
        return set(result.candidates) if isinstance(result, Solution) else set()

    inherited = pulled_in([key for key, backend in own.items() if backend == other], other)
    if other == "cpu" and (usual := [key for key in roots if fixed[key] != other]):
        shielded = replace(problem, backends=dict.fromkeys(inherited, other) | fixed)
        result = Solver(shielded, catalog).solve()
        inherited -= _used_on_gpu(result, usual, own) if isinstance(result, Solution) else set()
    return replace(problem, backends=dict.fromkeys(inherited, other) | fixed)


def _used_on_gpu(solution: Solution, roots: list[str], own: dict[str, str]) -> set[str]:
    pending = [want for _, wants in solution.solver.roots for want in wants if wants[0].key in roots]
    seen: set[str] = set()
    for want in pending:
        if want.kind in ("package", "extra") and want.key not in seen and own.get(want.key.partition("[")[0]) != "cpu":
            seen.add(want.key)
            pending += solution.wants_of(solution.chosen[want.key])
    return seen
