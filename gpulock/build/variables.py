"""The variables that a build sees: a clean environment, its tools, and what is locked."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpulock.build.compilers import Compiler, compiler_for_nvcc, supplied_compiler, write_wrappers
from gpulock.build.failures import BuildFailed, describe
from gpulock.build.jobs import parallel_jobs
from gpulock.hardware.tables import numbers
from gpulock.lockfile.model import Build, LockedTarget, Package
from gpulock.probe.commands import ask, folders_in, matching, which
from gpulock.probe.modules import NoModuleSystem, load_modules
from gpulock.probe.toolkits import find_toolkit, installed_toolkits

_WINDOWS = os.name == "nt"
_NVCC = "nvcc.exe" if _WINDOWS else "nvcc"
# These say who the user is and where the system keeps things. None of them changes what a compiler makes.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|(CARGO|RUSTUP)_HOME|PYENV_ROOT|DEVELOPER_DIR|MODULEPATH\w*|MODULES(HOME|_CMD)|LMOD_(?!REF_COUNT|FAMILY)\w+"
    r"|SYSTEM(ROOT|DRIVE)|WINDIR|COMSPEC|PATHEXT|OS|USER(NAME|PROFILE)|HOME(DRIVE|PATH)|(LOCAL)?APPDATA|PROGRAMDATA"
    r"|(COMMON)?PROGRAM(FILES(\(X86\))?|W6432)|PROCESSOR_ARCHITECTURE|NUMBER_OF_PROCESSORS|VS\d+COMNTOOLS|WINE\w+",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"(?<!\$)\{(cuda|nvcc|toolchain|cc|cxx|jobs|files|source|env|site|path|mpicc|cudnn|msbuild)\}"
)
_REMEDIES = {
    "cuda": 'set `backend = "cuda"` for it, so that it is locked with a toolkit',
    "toolchain": "it is locked with no supplied tools; name the folder itself instead",
    "cc": "install a C compiler, or add its module to the target's `modules`",
    "cxx": "install a C++ compiler, or add its module to the target's `modules`",
    "mpicc": "install MPI with its headers, or add its module to the target's `modules`",
    "cudnn": "install cuDNN with its headers, or add its module to the target's `modules`",
    "msbuild": 'install the Visual Studio Build Tools with the "Desktop development with C++" workload',
}


class MissingTool(BuildFailed):
    """A placeholder names something that this machine doesn't have."""


@dataclass(frozen=True)
class Workspace:
    """The folders of one build."""

    root: Path
    source: Path
    python: Path  # the build environment's

    @property
    def prefix(self) -> Path:
        return self.python.parent.parent

    @property
    def site_packages(self) -> Path:
        return next(iter(matching(self.prefix, "lib/python*/site-packages")), self.prefix / "Lib" / "site-packages")

    def folder(self, name: str) -> Path:
        (self.root / name).mkdir(exist_ok=True)
        return self.root / name


@dataclass(frozen=True)
class Tools:
    """What a build compiles with. Locking runs backends with `Tools.none`, since it must need no CUDA."""

    environ: Mapping[str, str]
    toolchain: Path | None = None
    cuda: Path | None = None
    compiler: Compiler | None = None

    @classmethod
    def none(cls, interpreter: Path) -> Tools:
        environ = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        # An interpreter from a module may not start without its own libpython.
        home = interpreter.resolve().parent.parent
        if own := [folder for folder in folders_in("LD_LIBRARY_PATH", os.environ) if folder.resolve().parent == home]:
            environ["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, own))
        return cls(environ)

    @classmethod
    def find(cls, package: Package, target: LockedTarget, interpreter: Path, toolchain: Path | None) -> Tools:
        environ = cls.none(interpreter).environ
        with suppress(NoModuleSystem):  # a cluster's target can be synced elsewhere; any missing tool is named below
            environ = load_modules(target.machine.modules, environ)
        compiler = supplied_compiler(toolchain) if toolchain else None
        if not (version := package.build and package.build.cuda):
            return cls(environ, toolchain, None, compiler)
        roots = (toolchain, toolchain / "Library") if toolchain else ()  # conda's layout on Windows
        supplied = next((root for root in roots if (root / "bin" / _NVCC).exists()), None)
        root = supplied or _machine_toolkit(version, environ, describe(package))
        if not compiler and not _WINDOWS:
            compiler = compiler_for_nvcc(numbers(version), environ, describe(package))
        return cls(environ, toolchain, root, compiler)


def _machine_toolkit(version: str, environ: Mapping[str, str], label: str) -> Path:
    # The user's CUDA_HOME may point the way, since only a toolkit of the locked version is taken.
    for searched in (environ, os.environ):
        if (toolkit := find_toolkit(version, searched)) and toolkit.nvcc:
            return toolkit.root
    found = installed_toolkits({**os.environ, **environ})
    raise BuildFailed(
        f"building {label} needs this machine's own nvcc {version}, which was not found",
        details=[f"{each.root} is CUDA {each.version}{'' if each.nvcc else ', without nvcc'}" for each in found],
        hints=[
            f"install the CUDA {version} toolkit, and put its nvcc on PATH or set CUDA_HOME",
            f'on a cluster, name its module on the target, as in `modules = ["cuda/{version}"]`',
        ],
    )


class Variables:
    """Fills in a build's placeholders, looking a tool up only if one names it."""

    def __init__(self, package: Package, workspace: Workspace, tools: Tools, python: str) -> None:
        self._package = package
        self._build = package.build or Build()
        self._workspace = workspace
        self._tools = tools
        self._wrappers = workspace.folder("compilers")
        if not _WINDOWS:
            reserve = sys.platform == "linux" and bool(self._build.bundle)
            write_wrappers(self._wrappers, tools.compiler, tools.environ, python=python, reserve_run_path=reserve)

    def fill_all(self, values: Mapping[str, str], *, skip_missing: bool = False) -> dict[str, str]:
        filled = {}
        for name, text in values.items():
            try:
                filled[name] = _PLACEHOLDER.sub(lambda match: self._value(match[1]), text)
            except MissingTool:
                if not skip_missing:
                    raise
        return filled

    def environment(self) -> dict[str, str]:
        """All but the locked variables, which go on top."""
        temporary = str(self._workspace.folder("tmp"))
        environ = {
            **self._tools.environ,
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temporary),
            **dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), self._jobs),
            "PATH": self._path,
            "VIRTUAL_ENV": str(self._workspace.prefix),
            "PYTHONNOUSERSITE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONUTF8": "1",
            "PIP_NO_INDEX": "1",  # setuptools would otherwise fetch `setup_requires` past the lock
        }
        if not any(name == "LANG" or name.startswith("LC_") for name in environ) and sys.platform == "linux":
            environ["LANG"] = "C.UTF-8"  # Python 3.6 has no UTF-8 mode
        if self._tools.compiler:
            environ |= {"CC": self._value("cc"), "CXX": self._value("cxx"), "CUDAHOSTCXX": self._value("cxx")}
        if root := self._tools.cuda:
            environ |= {"CUDA_HOME": str(root), "CUDA_PATH": str(root), "CUDACXX": self._value("nvcc")}
            folders = (root / "lib64", root / "lib64" / "stubs", *folders_in("LIBRARY_PATH", environ))
            environ["LIBRARY_PATH"] = os.pathsep.join(map(str, folders))
        return environ

    @cached_property
    def _jobs(self) -> str:
        chosen = self._build.env.get("MAX_JOBS", "")
        return chosen if chosen.isdigit() else str(parallel_jobs(bool(self._build.cuda)))

    @cached_property
    def _path(self) -> str:
        tools = [root / "bin" for root in (self._tools.cuda, self._tools.toolchain) if root]
        folders = (self._wrappers, self._workspace.python.parent, *tools, *folders_in("PATH", self._tools.environ))
        return os.pathsep.join(dict.fromkeys(map(str, folders)))

    def _value(self, name: str) -> str:
        workspace, tools, path = self._workspace, self._tools, {"PATH": self._path}
        finders: dict[str, Callable[[], object]] = {
            "cuda": lambda: tools.cuda,
            "nvcc": lambda: tools.cuda and tools.cuda / "bin" / _NVCC,
            "toolchain": lambda: tools.toolchain,
            "cc": lambda: which("cl" if _WINDOWS else "gcc", path) or which("cc", path),
            "cxx": lambda: which("cl" if _WINDOWS else "g++", path) or which("c++", path),
            "jobs": lambda: self._jobs,
            "files": lambda: workspace.folder("files"),
            "source": lambda: workspace.source,
            "env": lambda: workspace.prefix,
            "site": lambda: workspace.site_packages,
            "path": lambda: self._path,
            "mpicc": lambda: which("mpicc", path),
            "cudnn": self._cudnn,
            "msbuild": lambda: which("MSBuild", path) or self._msbuild(),
        }
        if not (value := finders[name]()):
            message = f"building {describe(self._package)} needs `{{{name}}}`, which was not found"
            raise MissingTool(message, hints=[_REMEDIES["cuda" if name == "nvcc" else name]])
        return str(value)

    def _cudnn(self) -> Path | None:
        tools = self._tools
        named = [Path(value) for name, value in sorted(tools.environ.items()) if "CUDNN" in name.upper()]
        beside = [folder.parent for name in ("CPATH", "LD_LIBRARY_PATH") for folder in folders_in(name, tools.environ)]
        roots = (tools.toolchain, self._workspace.site_packages / "nvidia" / "cudnn", *named, *beside, tools.cuda)
        return next((root for root in (*roots, Path("/usr")) if root and matching(root, "include/cudnn.h")), None)

    def _msbuild(self) -> str | None:
        programs = self._tools.environ.get("PROGRAMFILES(X86)")
        if not programs:
            return None
        vswhere = Path(programs, "Microsoft Visual Studio", "Installer", "vswhere.exe")
        query = ["-latest", "-products", "*", "-find", r"MSBuild\**\Bin\MSBuild.exe"]
        return next(iter(ask([vswhere, *query], self._tools.environ).out.splitlines()), None)
