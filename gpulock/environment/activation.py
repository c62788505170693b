"""The activation scripts of a new virtualenv: its final path, and the target's modules."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpulock.environment.names import SCRIPTS, SETTINGS
from gpulock.errors import GpulockError

_PLAIN_WORD = re.compile(r"\w[\w.+@/:=,-]*", re.ASCII)  # text to every shell, and an option to no command
# After an earlier environment is left, and before PATH is set: ours must come before a module's own Python.
_PLACE = re.compile(rb"^deactivate nondestructive\r?\n", re.MULTILINE)
_LOAD_MODULES = {
    "activate": """
if command -v module >/dev/null 2>&1; then
    module load {names}
elif [ -n "${{LMOD_CMD:-${{MODULES_CMD:-}}}}" ]; then
    eval "$("${{LMOD_CMD:-$MODULES_CMD}}" sh load {names})"
else
    echo "warning: there is no module command to load {names}" >&2
fi
""",
    "activate.csh": "\nmodule load {names}\n",
    "activate.fish": "\nmodule load {names}\n",
}


def finish_scripts(staged: Path, staged_below: str, modules: Sequence[str]) -> None:
    """`staged` was made at the path `staged_below` of the environment that it is about to become."""
    for name in modules:
        if not _PLAIN_WORD.fullmatch(name):
            raise GpulockError(f"`{name}` is not a module's name")
    for script in (staged / SETTINGS, *(staged / SCRIPTS).glob("*ctivate*")):
        content = script.read_bytes()
        for separator in {"/", os.sep, os.sep * 2}:  # however a shell quotes the path, this part needs no quoting
            content = content.replace(f"/{staged_below}".replace("/", separator).encode(), b"")
        if modules and script.name in _LOAD_MODULES:
            end = place.end() if (place := _PLACE.search(content)) else 0
            loading = _LOAD_MODULES[script.name].format(names=" ".join(modules))
            content = content[:end] + loading.encode() + content[end:]
        script.write_bytes(content)
