"""What a build compiles with: supplied by the lock, or found on the machine."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from gpulock.build.compilers import Compiler, compiler_for_nvcc, supplied_compiler
from gpulock.build.failures import BuildFailed, describe
from gpulock.build.msvc import Msvc, choose_msvc
from gpulock.frozen import frozen
from gpulock.hardware.tables import numbers
from gpulock.lockfile.model import RUNTIME, Build, LockedTarget, Package
from gpulock.probe.commands import folders_in, matching
from gpulock.probe.modules import NoModuleSystem, load_modules
from gpulock.probe.toolkits import find_toolkit, installed_toolkits

WINDOWS = os.name == "nt"
NVCC = "nvcc.exe" if WINDOWS else "nvcc"
# These say who the user is and where the system keeps things. None of them changes what a compiler makes.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|(CARGO|RUSTUP)_HOME|PYENV_ROOT|DEVELOPER_DIR|MODULEPATH\w*|MODULES(HOME|_CMD)|LMOD_(?!REF_COUNT|FAMILY)\w+"
    r"|SYSTEM(ROOT|DRIVE)|WINDIR|COMSPEC|PATHEXT|OS|USER(NAME|PROFILE)|HOME(DRIVE|PATH)|(LOCAL)?APPDATA|PROGRAMDATA"
    r"|(COMMON)?PROGRAM(FILES(\(X86\))?|W6432)|PROCESSOR_ARCHITECTURE|NUMBER_OF_PROCESSORS|VS\d+COMNTOOLS|WINE\w+",
    re.IGNORECASE,
)


@frozen
class Tools:
    """Locking runs backends with `Tools.none`, since it must need no CUDA."""

    environ: Mapping[str, str]
    toolchain: Path | None = None
    cuda: Path | None = None
    compiler: Compiler | None = None
    msvc: Msvc | None = None
    runtime: Path | None = None  # the supplied libraries that the environment will load

    @classmethod
    def none(cls, interpreter: Path) -> Tools:
        environ = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        # An interpreter from a module may not start without its own libpython.
        home = interpreter.resolve().parent.parent
        if own := [folder for folder in folders_in("LD_LIBRARY_PATH", os.environ) if folder.resolve().parent == home]:
            environ["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, own))
        return cls(environ)

    @classmethod
    def find(cls, package: Package, target: LockedTarget, interpreter: Path, native: Callable[[str], Path]) -> Tools:
        build, label, environ = package.build or Build(), describe(package), cls.none(interpreter).environ
        with suppress(NoModuleSystem):  # a cluster's target can be synced elsewhere; any missing tool is named below
            environ = load_modules(target.machine.modules, environ)
        toolchain = native(build.toolchain) if build.toolchain else None
        root = _toolkit(build.cuda, toolchain, environ, label) if build.cuda else None
        version = numbers(build.cuda or "")
        compiler, msvc = supplied_compiler(toolchain) if toolchain else None, None
        if target.machine.system == "windows" and (root or build.env):  # a plain build's backend finds its own
            msvc = choose_msvc(target.machine.compiler, version, environ, label)
            environ = msvc.environment(environ) if msvc else environ
        elif root and not compiler:
            compiler = compiler_for_nvcc(version, environ, label)
        runtime = native(RUNTIME) if build.links and RUNTIME in target.native else None
        return cls(environ, toolchain, root, compiler, msvc, runtime)

    def library_root(self, name: str, site_packages: Path) -> Path | None:
        """The folder that holds include/NAME.h. What the lock supplies comes before the machine's."""
        supplied = [each for root in (self.runtime, self.toolchain) if root for each in (root, root / "Library")]
        named = [Path(value) for variable, value in sorted(self.environ.items()) if name.upper() in variable.upper()]
        variables = ("CPATH", "LD_LIBRARY_PATH")
        beside = [folder.parent for variable in variables for folder in folders_in(variable, self.environ)]
        roots = (*supplied, site_packages / "nvidia" / name, *named, *beside, self.cuda, Path("/usr"))
        return next((root for root in roots if root and matching(root, f"include/{name}.h")), None)


def _toolkit(version: str, toolchain: Path | None, environ: Mapping[str, str], label: str) -> Path:
    if toolchain and (toolchain / "bin" / NVCC).exists():
        return toolchain
    # The user's CUDA_HOME may point the way, since only a toolkit of the locked version is taken.
    for searched in (environ, os.environ):
        if (toolkit := find_toolkit(version, searched)) and toolkit.nvcc:
            return toolkit.root
    found = installed_toolkits({**os.environ, **environ})
    hints = [
        f"install the CUDA {version} toolkit, and put its nvcc on PATH or set CUDA_PATH",
        f'on a cluster, name its module on the target, as in `modules = ["cuda/{version}"]`',
    ]
    raise BuildFailed(
        f"building {label} needs this machine's own nvcc {version}, which was not found",
        details=[f"{each.root} is CUDA {each.version}{'' if each.nvcc else ', without nvcc'}" for each in found],
        hints=hints[:1] if WINDOWS else hints,
    )
