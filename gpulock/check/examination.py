"""The part of a check that is the same with a lock and without: the binaries, and the trials."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpulock.check.findings import CheckOptions, Finding, Status, listing, or_else
from gpulock.check.gpu_code import gpu_code
from gpulock.check.inventory import Interpreter
from gpulock.check.knowledge import Known
from gpulock.check.libraries import DRIVER_LIBRARIES, Expectations, Libraries, driver_library
from gpulock.check.loader import Loader
from gpulock.check.trials import Runner, choose_trials
from gpulock.check.verdicts import judge
from gpulock.hardware.machine import Machine
from gpulock.native import runtime
from gpulock.progress import Reporter, count
from gpulock.store.wheels import processors

_MOST_AT_ONCE = 4  # each framework takes some hundred MB of the GPU just to start


@dataclass(frozen=True)
class Examination:
    interpreter: Interpreter
    environ: Mapping[str, str]
    known: Sequence[Known]
    direct: Collection[str]
    here: Machine
    meant_for: Machine  # this one, unless it has no GPU and a target says what the real one has
    target: str | None
    expected: Expectations
    options: CheckOptions
    shadowing: Status  # how bad it is if LD_LIBRARY_PATH replaces a library
    code_remedy: str
    trial_remedy: str  # for a failure that nothing else explains
    library_folders: Sequence[Path] = ()  # where packages look by themselves

    def run(self, earlier: Sequence[Finding], reporter: Reporter) -> list[Finding]:
        """Short trials run side by side while the binaries are read. Long ones have the machine to themselves."""
        runner = Runner(self.interpreter.path, self.environ, bool(self.here.gpus), self.options.timeout)
        trials = list(choose_trials(self.known, self.direct, self.options.tests))
        short = [trial for trial in trials if not trial.is_long]
        also = f", and running {count(len(short), 'smoke test')}" if short else ""
        with ThreadPoolExecutor(min(processors(), _MOST_AT_ONCE)) as pool:
            try:
                with reporter.task("Reading the binaries" + also):
                    attempting = pool.map(runner.attempt, short)
                    findings, excused = self._binaries()
                    attempts = list(attempting)
            except BaseException:
                runner.cancelled.set()
                pool.shutdown(cancel_futures=True)
                raise
        for trial in (trial for trial in trials if trial.is_long):
            with reporter.task(f"Testing {trial}"):
                attempts.append(runner.attempt(trial))
        gpus = listing(self.here.gpus) if len(self.here.gpus) == 1 else "the first GPU"
        excused |= set() if self.here.gpus else set(DRIVER_LIBRARIES)
        has_cause = any(each.status in (Status.WARNING, Status.FAILED) for each in (*earlier, *findings))
        remedy = (
            "this may follow from what is found above; `-v` shows the traceback" if has_cause else self.trial_remedy
        )
        judged = [found for attempt in attempts for found in judge(attempt, gpus, excused, remedy)]
        return findings + list(_without_repeats(judged))

    def _binaries(self) -> tuple[list[Finding], set[str]]:
        """The findings, and the libraries that this machine needn't have."""
        has_nvidia = self.meant_for.gpu_backend == "cuda"
        code = gpu_code(self.known, self.meant_for, self.code_remedy) if has_nvidia else []
        if self.here.system != "linux":
            message = "what the loader would find is worked out only on Linux"
            return [Finding(Status.UNVERIFIED, "libraries.platform", message), *code], set()
        packages = [each.package for each in self.known]
        loader = Loader(self.interpreter, packages, self.environ)
        libraries = Libraries(loader, packages, self.expected)
        cuda_files = {path for each in self.known if each.is_cuda_library for path in each.package.libraries}
        supplied = os.path.join(self.interpreter.prefix, runtime.FOLDER, "")
        uses_cuda = any(each.uses_gpu and each.subject.cuda for each in self.known)
        findings = [
            *(driver_library(loader) if uses_cuda and self.here.gpu_backend == "cuda" else ()),
            *libraries.missing(),
            *libraries.never_linked(self.library_folders),
            *libraries.too_old(),
            *libraries.shadowed(lambda path: path in cuda_files or path.startswith(supplied), self.shadowing),
            *libraries.unreadable(),
        ]
        if self.target and self.meant_for is not self.here and self.meant_for.glibc:
            findings += libraries.too_new_for(self.meant_for.glibc, self.target)
        total = sum(len(package.libraries) for package in packages)
        fine = Finding(
            Status.OK, "libraries.found", f"the loader finds what is needed by {count(total, 'binary file')}"
        )
        return [*(or_else(findings, fine) if total else findings), *code], libraries.excused


def _without_repeats(findings: Sequence[Finding]) -> Iterator[Finding]:
    """A package that fails to import fails each of its checks in the same words."""
    seen = set()
    for finding in findings:
        said = (finding.packages, finding.message.partition(": ")[2])
        if finding.status is Status.OK or said not in seen:
            yield finding
        seen.add(said)
