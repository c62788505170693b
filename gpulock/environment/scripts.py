"""Commands in an environment: launchers for entry points, and first lines that name its Python."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpulock.errors import GpulockError

_LONGEST_SHEBANG = 127  # what older kernels read
_ENTRY_POINT = re.compile(r"(?P<module>[\w.]+)\s*:\s*(?P<function>[\w.]+)\s*(\[.*\])?")
_CODING = re.compile(rb"[ \t\f]*#.*?coding[:=][^\n]*\n")
_LAUNCHER = """\
import sys
from {module} import {name}
if __name__ == "__main__":
    if sys.argv[0].endswith(".exe"):
        sys.argv[0] = sys.argv[0][:-4]
    sys.exit({function}())
"""


def with_interpreter(script: bytes, python: Path) -> bytes:
    """A wheel's script with its `#!python` line pointed at the environment."""
    first, _, body = script.partition(b"\n")
    arguments = b"".join(b" " + word for word in first.split()[1:])
    path = os.fsencode(python)
    if os.name == "nt" or (len(path + arguments) + 3 <= _LONGEST_SHEBANG and not re.search(rb"\s", path)):
        return b"#!" + path + arguments + b"\n" + body
    # To Python the shell's line is a comment, since it starts with a form feed; to the shell that is a word which
    # fails quietly. Unlike a quoted string, this leaves a docstring and `from __future__` imports in first place.
    coding = match[0] if (match := _CODING.match(body)) else b""
    quoted = b"'" + path.replace(b"'", b"'\\''") + b"'"
    line = b"\f#/ 2>/dev/null || exec " + quoted + arguments + b' "$0" "$@"\n'
    return b"#!/bin/sh\n" + coding + line + body[len(coding) :]


def launchers(entry_points: bytes, python: Path, origin: str) -> Iterator[tuple[str, bytes]]:
    """The file name and content for each command that `entry_points.txt` declares."""
    if not entry_points:
        return
    import configparser

    parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        parser.read_string("\n".join(map(str.strip, entry_points.decode(errors="replace").splitlines())))
    except configparser.Error as error:
        raise GpulockError(f"{origin}: its entry_points.txt is malformed") from error
    for kind in ("console", "gui"):
        for command, value in parser.items(f"{kind}_scripts") if parser.has_section(f"{kind}_scripts") else ():
            if not (match := _ENTRY_POINT.fullmatch(value)):
                raise GpulockError(f"{origin}: the command `{command}` points at `{value}`, not at `module:function`")
            if os.name == "nt":
                yield _windows_launcher(command, match["module"], match["function"], kind, python)
            else:
                code = _LAUNCHER.format(name=match["function"].partition(".")[0], **match.groupdict())
                yield command, with_interpreter(f"#!python\n{code}".encode(), python)


def _windows_launcher(command: str, module: str, function: str, kind: str, python: Path) -> tuple[str, bytes]:
    from installer.scripts import Script

    return Script(command, module, function, "gui" if kind == "gui" else "console").generate(str(python), "win-amd64")
