"""Making an empty virtualenv."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpulock.errors import GpulockError
from gpulock.hardware.tables import at_least
from gpulock.store.disk import remove_tree

_OLDEST_FOR_VIRTUALENV = "3.10"


# The user's own settings for virtualenv, such as `clear` or `system-site-packages`, must not apply.
_VIRTUALENV = """
import gc, os, sys
gc.disable()
sys.path[:] = sys.argv.pop(1).split(os.pathsep)
from virtualenv import cli_run
environ = {name: value for name, value in os.environ.items() if not name.startswith("VIRTUALENV_")}
environ["VIRTUALENV_CONFIG_FILE"] = os.devnull
cli_run(sys.argv[1:], setup_logging=False, env=environ)
"""

Variables = Mapping[str, str] | None  # an interpreter from a module may start only with that module's variables


def uses_virtualenv(version: str) -> bool:
    """For an older Python, its own `venv` is used."""
    return at_least(version, _OLDEST_FOR_VIRTUALENV)


def create_virtualenv(folder: Path, interpreter: Path, version: str, prompt: str, environ: Variables = None) -> None:
    """Files already in `folder` are kept. It runs as a process of its own, so that wheels can be placed meanwhile."""
    if uses_virtualenv(version):
        scratch = folder / ".virtualenv"  # or it would keep notes in the user's home
        options = ["--no-seed", f"--app-data={scratch}", f"--python={interpreter}", f"--prompt={prompt}", folder]
        ours = os.pathsep.join(filter(None, sys.path))  # `environ` may lack the PYTHONPATH that holds gpulock
        _run([sys.executable, "-c", _VIRTUALENV, ours, *options], interpreter, environ)
        remove_tree(scratch)
    else:
        _run([interpreter, "-IB", "-m", "venv", "--without-pip", f"--prompt={prompt}", folder], interpreter, environ)
        (folder / ".gitignore").write_text("*\n")
        _quote_path(folder)


def _quote_path(folder: Path) -> None:
    """An old `venv` puts the path between double quotes, where a shell would run any `$(...)` in a folder's name."""
    for script in folder.glob("bin/activate*"):
        written, safe = os.fsencode(f'"{folder}"'), os.fsencode(shlex.quote(str(folder)))
        script.write_bytes(script.read_bytes().replace(written, safe))


def python_version(interpreter: Path, environ: Variables = None) -> str:
    code = "import sys; print('%d.%d' % sys.version_info[:2])"
    return _run([interpreter, "-ISc", code], interpreter, environ).strip()


def _run(command: Sequence[object], interpreter: Path, environ: Variables) -> str:
    words = list(map(str, command))
    try:
        # It inherits our locks: if we are killed, the next sync must wait until it has stopped writing.
        done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, env=environ, close_fds=False)
    except OSError as error:
        raise GpulockError(f"can't run {interpreter}: {error.strerror}") from error
    if done.returncode:
        lines = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()
        raise GpulockError(f"can't make an environment with {interpreter}", details=lines[-3:])
    return done.stdout.decode()
