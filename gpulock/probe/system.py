"""The operating system, its C library, its compiler and its MPI."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from gpulock.probe.commands import ask, matching, which

_MPI_NAMES = {"Open MPI": "openmpi", "OpenRTE": "openmpi", "HYDRA": "mpich"}


def find_platform() -> str:
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    processor = platform.machine().lower()
    arm = "arm64" if system == "macos" else "aarch64"
    return system + "-" + {"amd64": "x86_64", "arm64": arm, "aarch64": arm}.get(processor, processor)


def find_glibc() -> str | None:
    try:
        found = re.search(r"glibc (\d+\.\d+)", getattr(os, "confstr", str)("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        return None
    return found[1] if found else None


def find_macos(environ: Mapping[str, str]) -> str | None:
    version = platform.mac_ver()[0]
    if version.startswith("10.16"):  # what a Python built with an old SDK is told on every later macOS
        version = ask(["/usr/bin/sw_vers", "-productVersion"], dict(environ, SYSTEM_VERSION_COMPAT="0")).out.strip()
    return ".".join(version.split(".")[: 2 if version.startswith("10.") else 1]) or None


def find_compiler(environ: Mapping[str, str]) -> str | None:
    """The compiler that a build would use, as `gcc-9`, `clang-15` or `msvc-19.29`."""
    if os.name == "nt":
        return _find_msvc(environ)
    if platform.system() == "Darwin" and not ask(["/usr/bin/xcode-select", "-p"], environ).ok:
        return None  # Apple's `cc` would open a dialog that offers to install one
    for command in (environ.get("CC", "").split(), ["gcc"], ["cc"], ["clang"]):
        program = which(command[0], environ) if command else None
        macros = ask([program, *command[1:], "-E", "-dM", "-x", "c", os.devnull], environ).out if program else ""
        for family, macro in (("clang", "__clang_major__"), ("gcc", "__GNUC__")):  # clang defines both
            found = re.search(rf"#define {macro} (\d+)", macros)
            if found:
                return f"{family}-{found[1]}"
    return None


def _find_msvc(environ: Mapping[str, str]) -> str | None:
    cl = which("cl", environ)
    found = re.search(r" 19\.(\d+)\.\d+", ask([cl], environ).err) if cl else None
    if found:
        return f"msvc-19.{found[1]}"
    programs = [Path(environ[name]) for name in ("PROGRAMFILES", "PROGRAMFILES(X86)") if name in environ]
    toolsets = [
        each for folder in programs for each in matching(folder, "Microsoft Visual Studio/*/*/VC/Tools/MSVC/14.*")
    ]
    return "msvc-19." + max(toolset.name.split(".")[1] for toolset in toolsets) if toolsets else None


def find_mpi(environ: Mapping[str, str]) -> str | None:
    """Only an MPI that can be compiled against counts."""
    launcher = which("mpiexec", environ) if which("mpicc", environ) else None
    banner = ask([launcher, "--version"], environ).out if launcher else ""
    return next((name for sign, name in _MPI_NAMES.items() if sign in banner), None)
