"""How a site steers pip to its own wheels: `find-links` folders, and a `_manylinux` module that refuses others."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from gpulock.probe.commands import ask, which
from gpulock.probe.pip_config import pip_setting

# PEP 600's protocol, asked about manylinux2014.
_ASK_OVERRIDE = """
import platform, _manylinux as site
if hasattr(site, "manylinux_compatible"):
    answer = site.manylinux_compatible(2, 17, platform.machine())
else:
    answer = getattr(site, "manylinux2014_compatible", None)
print("accepts" if answer is None or answer else "refuses")
"""


def find_wheelhouses(environ: Mapping[str, str]) -> list[str]:
    links = (pip_setting("find-links", environ) or "").split()
    folders = [unquote(urlsplit(link).path) if link.startswith("file:") else os.path.expanduser(link) for link in links]
    return list(dict.fromkeys(folder for folder in folders if os.path.isabs(folder) and os.path.isdir(folder)))


def accepts_manylinux(environ: Mapping[str, str]) -> bool:
    """Asked of the site's own Python, since the override may be in its library and not on PYTHONPATH."""
    for python in dict.fromkeys([str(which("python3", environ) or sys.executable), sys.executable]):
        answer = ask([python, "-B", "-c", _ASK_OVERRIDE], environ)
        if answer.ok:
            return not answer.out.rstrip().endswith("refuses")
    return True
