"""pip's configuration, read as pip reads it, without pip."""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpulock.errors import UsageError
from gpulock.probe.commands import folders_in, text_of


def pip_setting(key: str, environ: Mapping[str, str]) -> str | None:
    """What `pip install` would use for a key such as `index-url`: its variable, else [install], else [global]."""
    values = {}
    for path in _files(environ):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(text_of(path))
        except configparser.Error:  # going on could send a private package's name to the public index
            raise UsageError(f"pip's configuration file {path} can't be read", hints=["mend it"]) from None
        for section in parser.sections():
            for name, value in parser.items(section):
                if name.replace("_", "-") == key:
                    values[section] = value.strip()
    return environ.get("PIP_" + key.upper().replace("-", "_")) or values.get("install") or values.get("global") or None


def _files(environ: Mapping[str, str]) -> Iterator[Path]:
    """From the weakest to the strongest: the system's, the user's, the environment's, and PIP_CONFIG_FILE."""
    named = environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return
    home = Path(environ.get("USERPROFILE" if os.name == "nt" else "HOME") or os.path.expanduser("~"))
    if os.name == "nt":
        name, system = "pip.ini", [Path(environ.get("PROGRAMDATA", "C:/ProgramData"), "pip")]
        user = [home / "pip", Path(environ.get("APPDATA") or home, "pip")]
    else:
        shared = folders_in("XDG_CONFIG_DIRS", environ) or [Path("/etc/xdg")]
        name, system = "pip.conf", [*(folder / "pip" for folder in shared), Path("/etc")]
        user = [home / ".pip", Path(environ.get("XDG_CONFIG_HOME") or home / ".config", "pip")]
        if sys.platform == "darwin":
            system.append(Path("/Library/Application Support/pip"))
            user.append(home / "Library/Application Support/pip")
    for folder in (*system, *([] if os.path.exists(named) else user), Path(sys.prefix)):
        yield folder / name
    if named:
        yield Path(named)
