"""Running a command in an environment. The idle path uses this module: it imports nothing slow."""

from __future__ import annotations

import os
import sys

from gpulock.environment.names import SCRIPTS


def activated(folder: str, environ: dict[str, str]) -> dict[str, str]:
    """The variables as `activate` would leave them."""
    path = os.pathsep.join([os.path.join(folder, SCRIPTS), environ.get("PATH") or os.defpath])
    kept = {name: value for name, value in environ.items() if name not in ("PYTHONHOME", "__PYVENV_LAUNCHER__")}
    return kept | {"VIRTUAL_ENV": folder, "PATH": path}


def execute(command: list[str], environ: dict[str, str]) -> int:
    """Become the command, so that a scheduler's signals reach it. Raises OSError if it can't be started."""
    sys.stdout.flush()
    if sys.platform == "win32":
        return _wait_for(command, environ)
    import signal

    # Python ignores these two, and a command would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], command, environ)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _wait_for(command: list[str], environ: dict[str, str]) -> int:
    import shutil
    import signal
    import subprocess

    program = shutil.which(command[0], path=environ["PATH"]) or command[0]  # Windows would search our own PATH
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the command too, and it decides
    return subprocess.call([program, *command[1:]], env=environ)
