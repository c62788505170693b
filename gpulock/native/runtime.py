"""An environment's native libraries, and the start-up hook that lets packages find them without activation."""

from __future__ import annotations

import glob
import os
import pprint
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from pathlib import Path

from gpulock.errors import GpulockError
from gpulock.frozen import frozen
from gpulock.lockfile.model import RUNTIME, LockedTarget, Package
from gpulock.native.libraries import Library, in_loading_order
from gpulock.native.trees import entries_under, place_entry, vacant
from gpulock.probe.commands import folders_in, matching, which
from gpulock.probe.modules import load_modules
from gpulock.probe.toolkits import find_toolkit
from gpulock.progress import Reporter
from gpulock.store.placing import Placer

FOLDER = "native"  # in the environment
HOOK = "_gpulock_native"  # a module and a .pth file in site-packages
_WINDOWS = os.name == "nt"
_LOADER_VARIABLE = "PATH" if _WINDOWS else "LD_LIBRARY_PATH"
_IN_PREFIX = ("bin", "bin/x86_64", "Library/bin") if _WINDOWS else ("lib", "targets/*/lib")
_IN_SYSTEM = () if _WINDOWS else ("usr/local/lib", "usr/lib/*-linux-gnu", "usr/lib64")
_FOR_BUILDS_ONLY = (".a", ".lib")


@frozen
class Runtime:
    """All that was fetched and looked up for an environment, which `install` then only has to write."""

    prefix: Path | None = None  # the RUNTIME set, in the cache
    # For each top-level module, in loading order: files in the prefix or on the machine, and globs in site-packages.
    libraries: Mapping[str, Sequence[Path | str]] = field(default_factory=dict)
    reporter: Reporter = field(default_factory=Reporter)

    def install(self, venv: Path, site_packages: Path) -> None:
        """Write FOLDER and the HOOK files. They hold no path of `venv`, which may be a staging folder."""
        placer = Placer(self.reporter)
        for relative, source in entries_under(self.prefix) if self.prefix else ():
            if not relative.endswith(_FOR_BUILDS_ONLY):
                place_entry(source, vacant(venv / FOLDER, relative), placer)
        if not self.libraries:
            return
        copy = Path(os.path.relpath(venv / FOLDER, site_packages))
        table = {module: [self._as_glob(each, copy) for each in files] for module, files in self.libraries.items()}
        template = Path(__file__).with_name("hook.py").read_text(encoding="utf-8")
        hook = template.replace("LIBRARIES = {}", f"LIBRARIES = {pprint.pformat(table, width=120)}", 1)
        site_packages.mkdir(parents=True, exist_ok=True)
        (site_packages / f"{HOOK}.py").write_text(hook, encoding="utf-8")
        (site_packages / f"{HOOK}.pth").write_text(f"import {HOOK}\n", encoding="utf-8")

    def _as_glob(self, library: Path | str, copy: Path) -> str:
        if isinstance(library, str):
            return library
        if self.prefix and library.is_relative_to(self.prefix):
            library = copy / library.relative_to(self.prefix)
        return glob.escape(library.as_posix())


def runtime_libraries(
    target: LockedTarget,
    packages: Iterable[Package],
    native: Callable[[str], Path],
    reporter: Reporter,
    environ: Mapping[str, str] = os.environ,
) -> Runtime:
    """Fetch the target's RUNTIME set and look for what the lock expects of the machine. No environment is touched."""
    packages = list(packages)
    if not (users := [package for package in packages if package.libraries]):
        return Runtime()
    prefix = native(RUNTIME) if RUNTIME in target.native else None
    supplied = _folders(prefix, _IN_PREFIX) if prefix else []
    machine = _machine_folders(target, environ)
    libraries: dict[str, list[Path | str]] = {}
    missing: dict[str, None] = {}
    for package in users:
        files: list[Path] = []
        globs: list[str] = []
        for library in map(Library.named, package.libraries):
            in_wheel = any(library.wheel and each.name.startswith(library.wheel) for each in packages)
            found = library.find(supplied) or ([] if in_wheel else library.find(machine))
            files += found
            globs += [] if found else library.wheel_globs()
            if not found and not in_wheel and (library.wheel or library.name in target.needs.provides):
                missing[str(library)] = None
        # Wheels first: a library of the machine may need one of theirs, and they never need the machine's.
        for module in package.imports or [package.name.replace("-", "_")]:
            entries: list[Path | str] = [*libraries.get(module, ()), *globs, *in_loading_order(files, supplied)]
            libraries[module] = list(dict.fromkeys(entries))
    if missing and machine:
        reporter.warn(_missing_message(target, list(missing)))
    elif missing:
        reporter.detail(f"Nothing in the lock supplies {', '.join(missing)}")
    return Runtime(prefix, libraries, reporter)


def _machine_folders(target: LockedTarget, environ: Mapping[str, str]) -> list[Path]:
    """Where the machine's own libraries may be; nowhere if the lock relies on none."""
    if not (target.needs.toolkit or target.needs.provides):
        return []
    with suppress(GpulockError):  # whatever then can't be found is reported
        environ = load_modules(target.machine.modules, environ)
    folders: list[Path] = []
    if toolkit := find_toolkit(target.needs.toolkit, environ):
        folders += [*toolkit.library_folders, *_folders(toolkit.root, ["extras/CUPTI/lib64"])]
    if launcher := which("mpiexec", environ):
        folders.append(launcher.resolve().parent.parent / "lib")
    folders += folders_in(_LOADER_VARIABLE, environ) + _folders(Path("/"), _IN_SYSTEM)
    if target.needs.toolkit and not toolkit:  # libraries of another toolkit would pass for the right ones
        folders = [folder for folder in folders if not Library.named("cudart").find([folder])]
    return [folder.absolute() for folder in folders if folder.name != "stubs"]


def _missing_message(target: LockedTarget, missing: list[str]) -> str:
    own = f"CUDA {target.needs.toolkit} libraries" if target.needs.toolkit else "libraries"
    return (
        f"target `{target.name}` uses the machine's own {own}, and this one lacks {', '.join(missing)}; install or"
        " load them and run `gpulock sync --reinstall`, or take `toolkit` and `provides` off the target to have them"
        " supplied"
    )


def _folders(root: Path, patterns: Iterable[str]) -> list[Path]:
    return [folder for pattern in patterns for folder in matching(root, pattern)]
