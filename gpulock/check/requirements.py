"""For an environment with no lock: what its packages ask of each other, declared or not, and what to lock instead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpulock.check.findings import Finding, Status, listing
from gpulock.check.knowledge import Known
from gpulock.frozen import frozen
from gpulock.hardware.machine import Machine
from gpulock.hardware.pythons import marker_environment
from gpulock.solve.wording import format_range

_SEEDS = ("pip", "setuptools", "wheel", "pkg-resources", "uv")  # whatever made the environment left these


@frozen
class _Need:
    requirement: Requirement
    status: Status  # if it is unmet
    why: str = ""  # empty for what the package itself declares
    only_if_installed: bool = False


class Requirements:
    def __init__(self, known: Sequence[Known], machine: Machine, python_version: str) -> None:
        self._known, self._machine, self._python = known, machine, python_version
        self._markers = marker_environment(machine, python_version)
        self._by_key: dict[str, list[Known]] = {}
        for each in known:
            self._by_key.setdefault(each.book.key(each.name), []).append(each)

    def findings(self) -> Iterator[Finding]:
        for each in self._known:
            yield from self._by_rules(each)
            absent: dict[tuple[Status, str], list[str]] = {}
            for need in self._needs(each):
                wanted = f"{need.requirement.name}{format_range(need.requirement.specifier)}"
                found = self._answers(each, need.requirement)
                allowed = need.requirement.specifier
                if not found and not need.only_if_installed:
                    absent.setdefault((need.status, need.why), []).append(wanted)
                elif found and not any(allowed.contains(other.subject.version, prereleases=True) for other in found):
                    problem = f"needs {wanted}, and {listing(found)} is installed"
                    yield _finding(need.status, "packages.conflict", each, problem, need.why, f"takes {wanted}")
            for (status, why), names in absent.items():
                problem = f"needs {listing(names)}, which {'is' if len(names) == 1 else 'are'} not installed"
                yield _finding(status, "packages.missing", each, problem, why, "adds what it needs")

    def top_level(self) -> list[Known]:
        """What somebody asked for: a framework, or what no other package needs. Never what a recipe would add."""
        needed = set()
        for each in self._known:
            needs = [need for need in self._needs(each) if not need.only_if_installed]
            declared = (other for need in needs for other in self._answers(each, need.requirement))
            needed |= {other for other in declared if other is not each and not other.checks}
            added = [need.requirement for need in needs if need.why]
            added += [need for extra in each.extras for need in self._of_recipe_extra(each, extra)]
            needed |= {other for need in added for other in self._answers(each, need)}
        left = [each for each in self._known if each not in needed and each.name not in _SEEDS]
        return [each for each in left if not each.is_cuda_library] or left

    def lock_instead(self) -> list[str]:
        """Families go by their common name, so that the solver picks the member that fits."""
        lines: dict[str, str] = {}
        for each in self.top_level():
            family = each.book.family(each.name)
            is_flavour = family and (each.subject.cuda or each.is_cpu_only or len(self._by_key[family.name]) > 1)
            name = family.name if family and is_flavour else each.name
            lines[name] = f"{name}[{','.join(each.extras)}]" if each.extras else name
        return sorted(lines.values())

    def _by_rules(self, known: Known) -> Iterator[Finding]:
        for rule in known.rules:
            if rule.python and not rule.python.contains(self._python, prereleases=True):
                problem = f"needs Python {rule.python}, and this is {self._python}"
                yield _finding(Status.FAILED, "packages.python", known, problem, rule.why, "picks a Python that fits")
            if rule.refuse and self._machine.gpus:
                yield _finding(Status.WARNING, "packages.refused", known, "can't be used", rule.why, "avoids it")
        if self._machine.gpus and known.is_cpu_only:
            why = next((rule.why for rule in reversed(known.rules) if rule.cpu_only), "")
            problem = f"is CPU only, so it won't use {listing(self._machine.gpus)}"
            yield _finding(
                Status.WARNING, "packages.cpu-only", known, problem, why, "takes a GPU build if there is one"
            )

    def _needs(self, known: Known) -> Iterator[_Need]:
        """Declared bounds are often tighter than need be, so only a recipe's word fails a check."""
        declared = known.package.metadata.requires if known.package.metadata else ()
        extras = {extra: rule.why for rule in known.rules for extra in rule.extras}
        for requirement in declared:
            if self._applies(requirement):
                yield _Need(requirement, Status.WARNING)
            elif extra := next((extra for extra in extras if self._applies(requirement, extra)), None):
                yield _Need(requirement, Status.WARNING, extras[extra], only_if_installed=not self._machine.gpus)
        for rule in known.rules:
            # With no GPU in sight, nobody can say that a package was meant to use one.
            lenient = bool(rule.when.backend) and not self._machine.gpus
            for requirement in filter(self._applies, rule.requires):
                absent = not self._answers(known, requirement)
                yield _Need(requirement, Status.WARNING if lenient and absent else Status.FAILED, rule.why)
            yield from (_Need(each, Status.WARNING, rule.why, True) for each in filter(self._applies, rule.constrains))

    def _of_recipe_extra(self, known: Known, extra: str) -> Iterator[Requirement]:
        rules = (rule for recipe in known.book.about(known.name) for rule in recipe.rules)
        return (requirement for rule in rules if rule.when.extra == extra for requirement in rule.requires)

    def _answers(self, asker: Known, requirement: Requirement) -> Sequence[Known]:
        return self._by_key.get(asker.book.key(canonicalize_name(requirement.name)), ())

    def _applies(self, requirement: Requirement, extra: str = "") -> bool:

        try:
            return not requirement.marker or requirement.marker.evaluate(self._markers | {"extra": extra})
        except (ValueError, KeyError):
            return False


def _finding(status: Status, code: str, known: Known, problem: str, why: str, what_gpulock_does: str) -> Finding:
    remedy = f"lock `{known.book.key(known.name)}` with gpulock, which {what_gpulock_does}"
    return Finding(status, code, f"{known} {problem}", remedy, (known.name,), (why,) if why else ())
