"""An environment's native libraries, and the start-up hook that lets packages find them without activation."""

from __future__ import annotations

import os
import pprint
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpulock.errors import GpulockError
from gpulock.lockfile.model import RUNTIME, LockedTarget, Package
from gpulock.native.libraries import LibraryFolders, in_loading_order
from gpulock.native.trees import entries_under, place_entry
from gpulock.probe.commands import folders_in, matching, text_of, which
from gpulock.probe.modules import load_modules
from gpulock.probe.toolkits import find_toolkit
from gpulock.progress import Reporter
from gpulock.store.disk import remove_tree
from gpulock.store.placing import Placer

FOLDER = "native"  # in the environment
HOOK = "_gpulock_native"
_STAMP = ".gpulock"
_WINDOWS = os.name == "nt"
_LOADER_VARIABLE = "PATH" if _WINDOWS else "LD_LIBRARY_PATH"
_IN_PREFIX = ("bin", "bin/x86_64", "Library/bin") if _WINDOWS else ("lib", "targets/*/lib")
_IN_SITE_PACKAGES = ("nvidia/*/bin", "nvidia/*/bin/x86_64", "cu*/bin") if _WINDOWS else ("nvidia/*/lib", "cu*/lib")
_IN_SYSTEM = () if _WINDOWS else ("usr/local/lib", "usr/lib/*-linux-gnu", "usr/lib64")
_FOR_BUILDS_ONLY = (".a", ".lib")


@dataclass(frozen=True)
class Runtime:
    """All that was fetched and looked up for an environment, which `install` then only has to write."""

    packages: tuple[Package, ...] = ()  # those that load native libraries
    prefix: Path | None = None  # the RUNTIME set, in the cache
    machine_folders: tuple[Path, ...] = ()  # the machine's own libraries that the lock relies on
    reporter: Reporter = field(default_factory=Reporter)
    has_warned: bool = False  # that the machine's toolkit is absent, which explains any missing library

    def install(self, venv: Path, site_packages: Path) -> None:
        """Call this with the packages in place. It can be repeated, also after an interruption."""
        self._copy_prefix(venv / FOLDER)
        hook, start = site_packages / f"{HOOK}.py", site_packages / f"{HOOK}.pth"
        if libraries := self._libraries_by_module(venv, site_packages):
            template = Path(__file__).with_name("hook.py").read_text(encoding="utf-8")
            table = pprint.pformat(libraries, width=120)
            _write(hook, template.replace("LIBRARIES = {}", f"LIBRARIES = {table}", 1))
            _write(start, f"import {HOOK}\n")
        else:
            start.unlink(missing_ok=True)
            _write(hook, None)

    def _copy_prefix(self, folder: Path) -> None:
        if self.prefix and text_of(folder / _STAMP) == self.prefix.name:
            return
        staged = folder.with_name(f".{FOLDER}-new")
        remove_tree(staged)
        if self.prefix:
            if folder.exists() and not (folder / _STAMP).exists():
                raise GpulockError(f"{folder} is in the way, and gpulock didn't make it", hints=["move it elsewhere"])
            staged.mkdir()
            placer = Placer(self.reporter)
            for relative, source in entries_under(self.prefix):
                if not relative.endswith(_FOR_BUILDS_ONLY):
                    (staged / relative).parent.mkdir(parents=True, exist_ok=True)
                    place_entry(source, staged / relative, placer)
            (staged / _STAMP).write_text(self.prefix.name, encoding="utf-8")
        old = folder.with_name(f".{FOLDER}-old")
        remove_tree(old)
        if (folder / _STAMP).exists():
            folder.rename(old)
        if self.prefix:
            staged.rename(folder)
        remove_tree(old)

    def _libraries_by_module(self, venv: Path, site_packages: Path) -> dict[str, list[str]]:
        if not self.packages:
            return {}
        supplied = _folders(venv / FOLDER, _IN_PREFIX) + _folders(site_packages, _IN_SITE_PACKAGES)
        folders = LibraryFolders([*supplied, *_folders(venv, ["lib"]), *self.machine_folders])
        table: dict[str, list[str]] = {}
        for package in self.packages:
            found = {library: folders.find(library) for library in package.libraries}
            if (missing := [library for library, files in found.items() if not files]) and not self.has_warned:
                self.reporter.warn(_missing_message(package, missing, bool(self.machine_folders)))
            files = in_loading_order((file for files in found.values() for file in files), supplied)
            # Relative paths keep working where the environment is mounted under another name.
            paths = [os.path.relpath(file, site_packages) if file.is_relative_to(venv) else str(file) for file in files]
            for module in package.imports if paths else ():
                table[module] = list(dict.fromkeys([*table.get(module, ()), *paths]))
        return table


def runtime_libraries(
    target: LockedTarget,
    packages: Iterable[Package],
    native: Callable[[str], Path],
    reporter: Reporter,
    environ: Mapping[str, str] = os.environ,
) -> Runtime:
    """Fetch the target's RUNTIME set and look for what the lock expects of the machine. No environment is touched."""
    if not (users := tuple(package for package in packages if package.libraries)):
        return Runtime()
    prefix = native(RUNTIME) if RUNTIME in target.native else None
    if not (target.needs.toolkit or target.needs.provides):
        return Runtime(users, prefix, (), reporter)
    with suppress(GpulockError):  # whatever then can't be found is reported below
        environ = load_modules(target.machine.modules, environ)
    folders: list[Path] = []
    toolkit = find_toolkit(target.needs.toolkit, environ)
    if toolkit:
        folders += [*toolkit.library_folders, *_folders(toolkit.root, ["extras/CUPTI/lib64"])]
    if is_absent := bool(target.needs.toolkit and not toolkit):
        reporter.warn(
            f"target `{target.name}` loads libraries from a CUDA {target.needs.toolkit} toolkit, and none is here;"
            " sync again where it is, or remove `toolkit` from the target to have them supplied"
        )
    if launcher := which("mpiexec", environ):
        folders.append(launcher.resolve().parent.parent / "lib")
    folders += folders_in(_LOADER_VARIABLE, environ) + _folders(Path("/"), _IN_SYSTEM)
    usable = tuple(folder.absolute() for folder in folders if folder.name != "stubs")
    return Runtime(users, prefix, usable, reporter, is_absent)


def _missing_message(package: Package, missing: list[str], relies_on_machine: bool) -> str:
    names = ", ".join(library.replace(":", " ") for library in missing)
    if not relies_on_machine:
        return f"{package.name} loads {names}, which nothing in the lock supplies"
    remedy = "install or load what is missing, or remove `toolkit` or `provides` from the target to have it supplied"
    return f"{package.name} loads {names}, which this machine doesn't have; {remedy}"


def _folders(root: Path, patterns: Iterable[str]) -> list[Path]:
    return [folder for pattern in patterns for folder in matching(root, pattern)]


def _write(path: Path, text: str | None) -> None:
    """Replace a file in one step, or for None remove it."""
    if text == text_of(path):
        return
    for compiled in matching(path.parent / "__pycache__", f"{path.stem}.*.pyc"):  # its date counts in whole seconds
        compiled.unlink(missing_ok=True)
    if text is None:
        path.unlink(missing_ok=True)
        return
    staged = path.with_name(f"{path.name}.new")
    staged.write_text(text, encoding="utf-8")
    staged.replace(path)
