"""gpulock fetch"""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path

from gpulock.cli.terminal import Terminal
from gpulock.errors import GpulockError, UsageError
from gpulock.progress import count, format_size
from gpulock.project import Project
from gpulock.sync.fetch import FetchOptions, fetch_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="T", help="the locked target; not needed if there is only one")
    parser.add_argument("--to", required=True, metavar="DIR", help="the folder to fill")
    parser.add_argument("--built", action="store_true", help="add the wheels that were already built on this machine")
    parser.add_argument("--with-python", action="store_true", help="add an interpreter, for a machine that has none")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    project = Project.find(reporter=terminal)
    targets = project.locked_targets(args.target or os.environ.get("GPULOCK_TARGET") or None)
    if reasons := project.stale_reasons():
        raise GpulockError("gpulock.lock is out of date", details=reasons, hints=["run `gpulock lock`"])
    if len(targets) > 1:
        names = ", ".join(target.name for target in targets)
        raise UsageError(f"the lock has several targets: {names}", hints=["choose one with `--target NAME`"])
    options = FetchOptions(Path(args.to).absolute(), built=args.built, python=args.with_python)
    files = fetch_target(project.manifest, project.read_lock(), targets[0], options, terminal)
    size = format_size(sum(file.stat().st_size for file in files))
    command = shlex.join(["gpulock", "sync", "--target", targets[0].name, "--offline", "--from", args.to])
    terminal.info(f"Fetched {count(len(files), 'file')} ({size}) into {args.to}; install with `{command}`")
    if not args.with_python:
        terminal.info(f"That machine needs Python {targets[0].python}; `--with-python` adds it")
    return 0
