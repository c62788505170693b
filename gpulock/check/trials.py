"""Choosing the imports and recipe checks to try, and running each in a process of its own."""

from __future__ import annotations

import json
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any

from gpulock.check.knowledge import Known
from gpulock.check.packages import top_modules
from gpulock.check.processes import Ending, run_limited
from gpulock.frozen import frozen
from gpulock.probe.commands import text_of, which
from gpulock.recipes.checks import Check

SHORT_SECONDS, LONG_SECONDS = 120, 900  # an import from a cold network filesystem can take a minute
_HARNESS = Path(__file__).parent / "inside/harness.py"
_NOT_THE_PACKAGE = ("test", "tests", "doc", "docs", "example", "examples", "benchmarks", "scripts", "setup", "conftest")
_MOST_MODULES = 3
# Ranks may outnumber the cores, and CI runs as root. Open MPI refuses both unless told; the others read none of these.
_FOR_RANKS = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@frozen
class Trial:
    known: Known
    check: Check | None = None  # None for a plain import
    modules: Sequence[str] = ()

    @property
    def is_long(self) -> bool:
        return bool(self.check and self.check.long)

    def __str__(self) -> str:
        return f"{self.known}, {self.check.name}" if self.check else str(self.known)


@frozen
class Attempt:
    trial: Trial
    ending: Ending | None  # None if it needs mpiexec, and there is none
    progress: Sequence[Mapping[str, Any]] = field(default_factory=list)  # the harness's notes, from each process


def choose_trials(known: Sequence[Known], direct: Collection[str], with_long: bool) -> Iterator[Trial]:
    """Every package's own checks, and an import for each direct dependency that has none."""
    for each in known:
        checks = each.checks
        if each.name in direct and all(check.long for check in checks) and (modules := _modules(each)):
            yield Trial(each, modules=modules)
        yield from (Trial(each, check) for check in checks if with_long or not check.long)


@frozen
class Runner:
    python: Path
    environ: Mapping[str, str]
    has_gpu: bool
    timeout: float | None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def attempt(self, trial: Trial) -> Attempt:
        check, environ = trial.check, {**self.environ, "PYTHONFAULTHANDLER": "1"}
        launcher: list[str] = []
        if check and check.ranks:
            if not (mpiexec := which("mpiexec", environ)):
                return Attempt(trial, None)
            launcher = [str(mpiexec), "-n", str(check.ranks)]
            environ = {**_FOR_RANKS, **environ, "GPULOCK_CHECK_RANKS": str(check.ranks)}
        if check:
            arguments = ["gpu" if self.has_gpu and trial.known.uses_gpu else "cpu", str(check.script.absolute())]
            environ |= check.env
        else:
            arguments = ["import", *trial.modules]
        limit = self.timeout or (check and check.timeout) or (LONG_SECONDS if trial.is_long else SHORT_SECONDS)
        with tempfile.TemporaryDirectory(prefix="gpulock-check-", ignore_cleanup_errors=True) as folder:
            results, work = Path(folder, "results"), Path(folder, "work")
            results.mkdir()
            work.mkdir()
            command = [*launcher, str(self.python), str(_HARNESS), str(results), *arguments]
            ending = run_limited(command, work, environ, limit, self.cancelled)
            return Attempt(trial, ending, [json.loads(text_of(file)) for file in sorted(results.glob("*.json"))])


def _modules(known: Known) -> list[str]:
    """The recipe's choice, else the module of the package's own name, else its few public ones."""
    if known.is_cuda_library:
        return []
    found, own = top_modules(known.package), known.book.imports(known.name)[0]
    if named := [module for module in found if module.lower().replace(".", "_") == own.lower()]:
        return named
    if any(module.startswith(f"{own}.") for module in found) or _is_editable(known, own):
        return [own]
    public = [module for module in found if module[0] != "_" and module.partition(".")[0] not in _NOT_THE_PACKAGE]
    return public[:_MOST_MODULES]


def _is_editable(known: Known, module: str) -> bool:
    """Whether one of its .pth files leads to a folder with that module."""
    lines = (line for path in known.package.files if path.endswith(".pth") for line in text_of(Path(path)).splitlines())
    folders = [Path(known.package.site, line) for line in lines if line and not line.startswith(("import", "#"))]
    declared = text_of(Path(known.package.info, "top_level.txt")).split()
    return module in declared or any((each / name).exists() for each in folders for name in (module, f"{module}.py"))
