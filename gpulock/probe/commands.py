"""Asking programs and small system files, where no answer is an ordinary result."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_PATIENCE_SECONDS = 60  # a cold network filesystem can be this slow


class Answer(NamedTuple):
    ok: bool
    out: str
    err: str


def ask(command: Sequence[str | Path], environ: Mapping[str, str]) -> Answer:
    try:
        done = subprocess.run(  # noqa: UP022 (Python 3.6 has no capture_output)
            [str(word) for word in command],
            env=dict(environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=_PATIENCE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Answer(False, "", str(error))
    return Answer(done.returncode == 0, os.fsdecode(done.stdout), done.stderr.decode(errors="replace"))


def which(name: str, environ: Mapping[str, str]) -> Path | None:
    found = shutil.which(name, path=environ.get("PATH", os.defpath))
    return Path(os.path.abspath(found)) if found else None


def folders_in(variable: str, environ: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in environ.get(variable, "").split(os.pathsep) if folder]


def text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def matching(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []
