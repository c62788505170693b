"""What an attempt at a trial comes to, with the reason that a framework would swallow."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from gpulock.check.findings import Finding, Status, listing
from gpulock.check.processes import Ending
from gpulock.check.trials import Attempt

_STEPS = {"import": "to import", "cpu": "on the CPU", "gpu": "on the GPU", "exit": "at exit"}
_TELLING = re.compile(r"error|fail|fatal|abort|cannot|could not|unable|not found|undefined|no such|insufficient", re.I)
_LONGEST_LINE = 300
# Symptoms whose cause doesn't depend on the package.
_REMEDIES = {
    r"out of memory|OUT_OF_MEMORY|ALLOC_FAILED|busy or unavailable": "the GPU is in use; `nvidia-smi` shows by what",
    r"no kernel image|NO_BINARY_FOR_GPU|invalid device function": "it has no code for this GPU: lock for this machine",
    r"driver.* (is insufficient|is too old)|InsufficientDriver|unsupported toolchain": (
        "have the driver updated, or lock for this machine's driver"
    ),
    r"SIGILL|Illegal instruction": "it was compiled for a newer processor than this one: build it here",
    r"SIGKILL": "it may have run out of memory, as under a login node's limits",
    r"another MPI": "put the MPI that it was built for first on PATH, and take others out of LD_LIBRARY_PATH",
}


def judge(attempt: Attempt, gpus: str, excused: Collection[str], remedy: str) -> Iterator[Finding]:
    """`gpus` names those in use, if any. A failure that names an `excused` library says nothing of the environment."""
    trial, ending, notes = attempt.trial, attempt.ending, attempt.progress
    area, names = "test" if trial.is_long else "smoke", (trial.known.name,)
    if ending is None:
        hint = "load the MPI's module, or add it to the target's `modules`; a lock with no `provides` supplies one"
        yield Finding(Status.FAILED, f"{area}.launcher", f"{trial}: there is no mpiexec on PATH", hint, names)
        return
    ranks = (trial.check and trial.check.ranks) or 1
    if ending.status != 0 or [each["step"] for each in notes] != ["exit"] * ranks:
        yield _failure(attempt, ending, area, excused, remedy)
        return
    done, said = notes[0]["done"], notes[0].get("said")
    if "gpu" in done:
        said = f"computes on {gpus}" + (", and agrees with the CPU" if {"cpu", "reference"} & {*done} else "")
    elif "cpu" in done:
        said = "computes on the CPU"
    lacks_gpu = notes[0].get("has_gpu") and "gpu" not in done and trial.known.uses_gpu
    if trial.check is None:
        yield Finding(Status.OK, "smoke.import", f"{trial}: imports {listing(trial.modules)}", packages=names)
    elif said or not lacks_gpu:
        took = f" ({ending.seconds:.0f} s)" if trial.is_long else ""
        yield Finding(Status.OK, f"{area}.passed", f"{trial}: {said or 'passes'}{took}", packages=names)
    if lacks_gpu:
        yield Finding(Status.UNVERIFIED, f"{area}.no-gpu", f"{trial}: not run on a GPU", packages=names)


def judge_command(command: str, ending: Ending) -> Finding:
    """For one of the manifest's own tests."""
    if ending.status == 0:
        return Finding(Status.OK, "test.passed", f"`{command}` passes ({ending.seconds:.0f} s)")
    remedy = "`--timeout` allows more" if ending.status is None else f"`gpulock run {command}` shows all its output"
    details = tuple(_lines(ending.output)[-5:])
    return Finding(Status.FAILED, "test.failed", f"`{command}` {ending}", remedy, details=details, log=ending.output)


def _failure(attempt: Attempt, ending: Ending, area: str, excused: Collection[str], remedy: str) -> Finding:
    trial, names = attempt.trial, (attempt.trial.known.name,)
    note: Mapping[str, Any] = max(attempt.progress, key=lambda each: "causes" in each, default={})
    causes = list(dict.fromkeys(map(_gist, note.get("causes", ()))))
    log = f"{ending.output}{note.get('traceback', '')}".strip()
    unframed = re.sub(r"(?m)^(  File .*\n(    .*\n)*|\*\*\*.*)", "", ending.output)  # tracebacks' frames, and banners
    logged = [line for line in dict.fromkeys(_lines(unframed)) if _TELLING.search(line)]
    # Frameworks mention the absent driver in passing, which must not excuse a crash or a hang.
    evidence = "\n".join(note.get("causes") or (logged[-1:] if (ending.status or 0) > 0 else ()))
    if absent := [soname for soname in excused if soname in evidence]:
        message = f"{trial}: can't be tried without {listing(absent)}, which this machine lacks"
        return Finding(Status.UNVERIFIED, f"{area}.no-gpu", message, packages=names, log=log)
    when = _STEPS.get(note.get("step", ""), "")
    if causes:
        problem = f"fails {when}: {causes[0]}" if when else causes[0]
        details = [f"caused by {cause}" for before, cause in pairwise(causes) if cause.partition(": ")[2] not in before]
    elif ending.status == 0:
        ranks = trial.check.ranks if trial.check else None
        problem, details = f"mpiexec ran {len(attempt.progress)} of {ranks} ranks" if ranks else "ended early", []
    else:
        problem, details = f"{ending} {when.replace('to import', 'while importing')}".strip(), []
    details += [f"it logged: {line}" for line in _most_telling(logged, ending.output, bool(causes))]
    if ending.status is None:
        code, remedy = f"{area}.timeout", "`--timeout` allows more; `-v` shows its output"
    else:
        code, text = f"{area}.failed", "\n".join([problem, *details])
        remedy = next((advice for symptom, advice in _REMEDIES.items() if re.search(symptom, text)), remedy)
    return Finding(Status.FAILED, code, f"{trial}: {problem}", remedy, names, tuple(details), log)


def _gist(error: str) -> str:
    """Long messages open with a banner and advice, and keep the cause for a later line."""
    kind, _, text = error.partition(": ")
    lines = [line for line in _lines(text) if re.search(r"\w", line)] or [""]
    causes = [line for line in lines[1:] if re.search(r"\w(Error|Exception): |[Oo]riginal error|cannot open", line)]
    return f"{kind}: {' ... '.join([lines[0], *causes[-1:]])}".rstrip(": ")


def _most_telling(logged: Sequence[str], output: str, has_cause: bool) -> Sequence[str]:
    about_libraries = [line for line in logged if re.search(r"\.so\b|\.dll\b", line)]
    return (about_libraries or logged)[:3] or ([] if has_cause else _lines(output)[-2:])


def _lines(text: str) -> list[str]:
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\0-\x08\x0e-\x1f]", "", text)
    lines = [" ".join(line.split()) for line in plain.splitlines() if line.strip()]
    return list(map(_shortened, lines))


def _shortened(line: str) -> str:
    """C++ libraries put paths and signatures before the reason."""
    if _LONGEST_LINE < len(line) < 10 * _LONGEST_LINE:
        line = re.sub(r"\S*::\S.{0,300}? \[with [^\]]*\] ?|/\S*/(?=\w+\.(cc|cpp|cu|h)\b)", "", line)
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
