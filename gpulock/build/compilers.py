"""The host compiler of a build, and the wrappers that make what it produces portable."""

from __future__ import annotations

import os
import platform
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpulock.build.failures import BuildFailed
from gpulock.frozen import frozen
from gpulock.hardware import cuda
from gpulock.hardware.tables import Numbers, dotted
from gpulock.probe.commands import ask, matching, which

_C_NAMES = ("gcc", "cc", f"{platform.machine()}-linux-gnu-gcc")
_CXX_NAMES = ("g++", "c++", f"{platform.machine()}-linux-gnu-g++")
_BINUTILS = ("ar", "as", "ld", "nm", "objcopy", "objdump", "ranlib", "strip")
_OLDEST_GCC = 5
# A run path can only be rewritten in place, so the linker is asked for room. Nothing is ever found there.
RESERVED_RUN_PATH = "/dev/null/" + "x" * 240

_WRAPPER = """\
#!/bin/sh
shared=
for argument do
    shift
    case $argument in
        -march=native | -mtune=native | -mcpu=native) continue ;;
        -shared) shared=yes ;;
    esac
    set -- "$@" "$argument"
done
[ "$shared" ] && set -- "$@" {when_shared}
exec {command} "$@"
"""


@frozen
class Compiler:
    cc: Path
    cxx: Path
    supplied: bool = False


def supplied_compiler(prefix: Path) -> Compiler | None:
    found = matching(prefix / "bin", "*-conda-linux-gnu-g++")
    return Compiler(found[0].with_name(found[0].name.replace("g++", "gcc")), found[0], True) if found else None


def compiler_for_nvcc(toolkit: Numbers, environ: Mapping[str, str], label: str) -> Compiler:
    """The machine's default compiler if nvcc accepts it, else its newest one that nvcc does."""
    newest = cuda.newest_gcc(toolkit)
    names = [(f"gcc{suffix}", f"g++{suffix}") for suffix in ("", *(f"-{n}" for n in range(newest, _OLDEST_GCC, -1)))]
    refused = []
    for c_name, cxx_name in (*names, ("clang", "clang++")):
        if (cc := which(c_name, environ)) and (cxx := which(cxx_name, environ)):
            version = re.match(r"[0-9]*", ask([cxx, "-dumpversion"], environ).out)
            found = f"{c_name.partition('-')[0]}-{version[0] if version else ''}"
            if cuda.accepts_compiler(toolkit, found):
                return Compiler(cc, cxx)
            refused.append(f"{cxx} is {found}, which is too new")
    raise BuildFailed(
        f"building {label} needs a C++ compiler that nvcc {dotted(toolkit)} accepts, and this machine has none",
        details=refused,
        hints=[f"install g++-{newest} or older, or add its module to the target's `modules`"],
    )


def write_wrappers(
    folder: Path, compiler: Compiler | None, environ: Mapping[str, str], *, python: str, reserve_run_path: bool
) -> None:
    """Fill a folder, for the front of PATH, with the usual compiler names. Flags for the building CPU are dropped."""
    commands = {name: which(name, environ) for name in (*_C_NAMES, *_CXX_NAMES, "clang", "clang++")}
    flags: list[str] = []
    when_shared = [f"-Wl,-rpath,{RESERVED_RUN_PATH}"] if reserve_run_path else []
    if compiler:
        commands |= dict.fromkeys(_C_NAMES, compiler.cc) | dict.fromkeys(_CXX_NAMES, compiler.cxx)
    if compiler and compiler.supplied:
        flags = [*_static_cxx_library(compiler, folder / "lib", environ), *_multiarch_headers(python, folder)]
        when_shared.append("-Wl,--exclude-libs,libstdc++.a")  # or it would mix with the process's own copy
        for name in _BINUTILS:
            if (tool := compiler.cxx.with_name(compiler.cxx.name.replace("g++", name))).exists():
                (folder / name).symlink_to(tool)
    for name, command in commands.items():
        if command:
            _write_wrapper(folder / name, [str(command), *flags], when_shared)


def _write_wrapper(path: Path, command: Sequence[str], when_shared: Sequence[str]) -> None:
    path.write_bytes(os.fsencode(_WRAPPER.format(command=shlex.join(command), when_shared=shlex.join(when_shared))))
    path.chmod(0o755)


def _static_cxx_library(compiler: Compiler, folder: Path, environ: Mapping[str, str]) -> list[str]:
    """A supplied compiler's libstdc++ may be newer than the machine's, and is gone when the cache is cleaned.

    A folder that holds only the archive also catches an explicit `-lstdc++`, which `-static-libstdc++` misses.
    """
    archive = Path(ask([compiler.cxx, "-print-file-name=libstdc++.a"], environ).out.strip())
    if not archive.is_absolute():
        return []
    folder.mkdir()
    (folder / archive.name).symlink_to(archive)
    return [f"-L{folder}"]


def _multiarch_headers(python: str, folder: Path) -> list[str]:
    """Debian's pyconfig.h includes one in /usr/include, where a compiler with its own sysroot doesn't look."""
    found = matching(Path("/usr/include"), f"*-linux-gnu/python{python}*")
    for headers in found:
        link = folder / "include" / headers.parent.name / headers.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(headers)
    return [f"-idirafter{folder / 'include'}"] if found else []
