"""Checking an environment that any tool made, with only the recipes to go by."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpulock.binaries.libraries import is_part_of_cuda
from gpulock.check import machine, packages
from gpulock.check.examination import Examination
from gpulock.check.findings import CheckOptions, Finding, Report, Status, listing, or_else
from gpulock.check.inventory import Interpreter, describe_interpreter, importable
from gpulock.check.knowledge import as_found, is_optional
from gpulock.check.libraries import Expectations
from gpulock.check.overlaps import overlaps
from gpulock.check.requirements import Requirements
from gpulock.errors import GpulockError, UsageError
from gpulock.hardware.machine import Machine
from gpulock.hardware.tables import dotted, numbers
from gpulock.native.libraries import Library
from gpulock.probe.commands import which
from gpulock.probe.interpreters import OLDEST
from gpulock.probe.machine import probe_machine
from gpulock.probe.toolkits import find_toolkit
from gpulock.progress import Reporter, count
from gpulock.recipes.book import RecipeBook, bundled_recipes

_IN_A_FOLDER = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
_REINSTALL = "reinstall it; installing or uninstalling a package with the same files can do this"
_AFRESH = "make the environment afresh: uninstalling one would take the other's files with it"


def check_python(python: str, options: CheckOptions, reporter: Reporter, declared: Machine | None = None) -> Report:
    """`python` is an interpreter, its name, or its environment's folder. `declared` stands in for an absent GPU."""
    interpreter = _interpreter(python)
    environ = {**os.environ, "PATH": f"{interpreter.path.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
    probe, book = probe_machine(), RecipeBook(bundled_recipes())
    here = probe.machine
    meant_for = replace(declared, platform=here.platform) if declared and not here.gpus else here
    installed = importable(interpreter)
    known = as_found(installed, meant_for, interpreter.python, book)
    requirements = Requirements(known, meant_for, interpreter.version)

    findings = machine.against_recipes(known, meant_for)
    if not here.gpus and (options.require_gpu or probe.gpu_problem or any(each.uses_gpu for each in known)):
        findings.append(machine.no_gpu(probe, options.require_gpu))
    findings = or_else(findings, Finding(Status.OK, "machine.fits", f"nothing is known against this machine ({here})"))
    about_packages = [
        *packages.installed_twice(installed, _AFRESH),
        *overlaps(installed, book, f"keep only one, and {_AFRESH}"),
        *requirements.findings(),
        *packages.damaged_files([each for each in installed if not each.is_repackaged], options.hashes, _REINSTALL),
    ]
    if options.hashes and (repackaged := [each for each in installed if each.is_repackaged]):
        message = f"conda and system packages keep no true hashes: {listing(repackaged)}"
        about_packages.append(Finding(Status.UNVERIFIED, "files.unknown", message))
    fine = f"{count(len(installed), 'package')} on Python {interpreter.version}, with no conflict that is known"
    findings += or_else(about_packages, Finding(Status.OK, "packages.consistent", fine))

    toolkit = find_toolkit(None, environ)
    supplying = "lock the package with gpulock, which supplies CUDA's libraries; or load the toolkit that has them"
    expected = Expectations(
        remedy="reinstall the package that holds it, or lock with gpulock",
        is_optional=partial(is_optional, book),
        loads={each.name: each.libraries for each in known},
        from_machine=lambda library: is_part_of_cuda(library) or bool(Library.named(library).wheel),
        machine_status=Status.FAILED if meant_for.gpus else Status.WARNING,
        machine_remedy=supplying,
    )
    findings += Examination(
        interpreter=interpreter,
        environ=environ,
        known=known,
        direct={each.name for each in requirements.top_level()},
        here=here,
        meant_for=meant_for,
        target=options.target,
        expected=expected,
        options=options,
        shadowing=Status.WARNING,
        code_remedy="lock it with gpulock for this GPU, or build it from source",
        trial_remedy="`-v` shows the traceback",
        library_folders=toolkit.library_folders if toolkit else (),
    ).run(findings, reporter)
    return Report(interpreter.prefix, findings, options.target, requirements.lock_instead())


def _interpreter(python: str) -> Interpreter:
    given = Path(os.path.abspath(os.path.expanduser(python)))  # never resolved: a virtualenv's Python is a link
    choices = [given / name for name in _IN_A_FOLDER] if given.is_dir() else [given]
    path = next((each for each in choices if os.path.lexists(each)), None) or which(python, os.environ)
    if path is None:
        raise UsageError(f"--python {python}: there is no Python there", hints=["give an interpreter, or its folder"])
    if not path.exists():
        problem = f"{path} is a link to {os.path.realpath(path)}, which is gone"
        raise GpulockError(problem, hints=["the Python that it was made from was removed: make it afresh"])
    interpreter = describe_interpreter(path, os.environ)
    if numbers(interpreter.version) < OLDEST:
        raise UsageError(f"{path} is Python {interpreter.version}, and gpulock knows {dotted(OLDEST)} and later")
    return interpreter
