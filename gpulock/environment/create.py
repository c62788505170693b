"""Making an empty virtualenv."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from gpulock.errors import GpulockError
from gpulock.hardware.tables import at_least
from gpulock.store.disk import remove_tree

_OLDEST_FOR_VIRTUALENV = "3.10"


def create_virtualenv(folder: Path, interpreter: Path, version: str, prompt: str) -> None:
    """Files already in `folder` are kept. It runs as a process of its own, so that wheels can be placed meanwhile."""
    if at_least(version, _OLDEST_FOR_VIRTUALENV):
        scratch = folder / ".virtualenv"  # or it would keep notes in the user's home
        options = ["--no-seed", f"--app-data={scratch}", f"--python={interpreter}", f"--prompt={prompt}", str(folder)]
        _run([sys.executable, "-c", _VIRTUALENV, *options], interpreter)
        remove_tree(scratch)
    else:
        _run([str(interpreter), "-IB", "-m", "venv", "--without-pip", f"--prompt={prompt}", str(folder)], interpreter)
        (folder / ".gitignore").write_text("*\n")


def python_version(interpreter: Path) -> str:
    return _run([str(interpreter), "-ISc", "import sys; print('%d.%d' % sys.version_info[:2])"], interpreter).strip()


# The user's own settings for virtualenv, such as `clear` or `system-site-packages`, must not apply.
_VIRTUALENV = """
import os, sys
sys.path[:] = filter(None, sys.path)
from virtualenv import cli_run
environ = {name: value for name, value in os.environ.items() if not name.startswith("VIRTUALENV_")}
environ["VIRTUALENV_CONFIG_FILE"] = os.devnull
cli_run(sys.argv[1:], setup_logging=False, env=environ)
"""


def _run(command: list[str], interpreter: Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise GpulockError(f"can't run {interpreter}: {error.strerror}") from error
    if done.returncode:
        lines = (done.stdout + done.stderr).strip().splitlines()
        raise GpulockError(f"can't make an environment with {interpreter}", details=lines[-3:])
    return done.stdout
