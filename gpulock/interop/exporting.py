"""`gpulock export`: one target's lock in another installer's format, and what is lost on the way."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpulock.errors import GpulockError
from gpulock.frozen import frozen
from gpulock.index.client import Indexes
from gpulock.interop.addresses import shown, without_secrets
from gpulock.interop.formats import pylock_text, requirements_text
from gpulock.lockfile.model import WHEELHOUSE, Lock, LockedTarget, Package
from gpulock.manifest.model import DEFAULT_INDEX, Manifest
from gpulock.progress import Reporter
from gpulock.store.cache import Cache

_LISTING_THREADS = 16


@frozen
class Exported:
    text: str
    packages: int
    losses: tuple[str, ...]  # what the lock says and the format can't


def export_pylock(
    manifest: Manifest, lock: Lock, target: LockedTarget, groups: Collection[str], folder: Path, reporter: Reporter
) -> Exported:
    """Paths are written relative to `folder`, where the file will be."""
    packages = target.selected(groups)
    urls = _urls(manifest, lock, target, [package for package in packages if not package.source], reporter)
    losses = list(_losses(manifest, packages, target))
    if unhashed := _unhashed(packages):
        losses.append(f"{unhashed}; pip then needs `--no-require-hashes`, and still checks the hashes that are there")
    printable = tuple(map(shown, losses))
    return Exported(pylock_text(target, packages, urls, printable, manifest.root, folder), len(packages), printable)


def export_requirements(
    manifest: Manifest, lock: Lock, target: LockedTarget, groups: Collection[str], reporter: Reporter
) -> Exported:
    """Only files of other indexes get a URL: with `--extra-index-url`, every package would be sought in all of them."""
    packages = target.selected(groups)
    elsewhere = [each for each in packages if each.file and not each.source and each.file.index != DEFAULT_INDEX]
    urls = _urls(manifest, lock, target, elsewhere, reporter)
    losses = list(_losses(manifest, packages, target))
    if unhashed := _unhashed(packages):
        losses.append(f"{unhashed}, and pip wants one for every line; the file ends with the commands to run after it")
    index = manifest.indexes.get(DEFAULT_INDEX)
    printable = tuple(map(shown, losses))
    text = requirements_text(target, packages, urls, printable, index and without_secrets(index), manifest.root)
    return Exported(text, sum(1 for package in packages if package.file), printable)


def _unhashed(packages: Sequence[Package]) -> str:
    names = ", ".join(package.name for package in packages if not package.file)
    return names and f"{names}: a folder or a git commit has no hash"


def _urls(
    manifest: Manifest, lock: Lock, target: LockedTarget, packages: Sequence[Package], reporter: Reporter
) -> dict[str, str]:
    """By package. A lock names only each file's index, so that it holds for any mirror."""

    def find(package: Package) -> str:
        file = package.file
        assert file
        if file.index == WHEELHOUSE:
            listing = indexes.wheelhouse_files(target.machine.wheelhouse, package.name)
        else:
            listing = indexes.files(file.index, package.name)
        found = next((each for each in listing if each.name == file.name), None)
        if found is None or found.sha256 not in (None, file.sha256):
            problem = "does not list" if found is None else "gives another hash than the lock for"
            hint = f"`gpulock lock -P {package.name}` locks what it serves now"
            raise GpulockError(f"index `{file.index}` {problem} {file.name}", hints=[hint])
        return without_secrets(found.url)

    addresses = {**lock.indexes, **manifest.indexes}
    indexes = Indexes(addresses, Cache.from_environment(), reporter, root=manifest.root)
    with ThreadPoolExecutor(_LISTING_THREADS) as pool, indexes:
        return dict(zip((package.name for package in packages), pool.map(find, packages), strict=True))


def _losses(manifest: Manifest, packages: Sequence[Package], target: LockedTarget) -> Iterator[str]:
    for package in packages:
        if package.libraries:
            supplied = ", ".join(spec for native in target.native.values() for spec in native.specs)
            yield (
                f"{package.name} loads {', '.join(package.libraries)}, which gpulock finds and preloads; "
                "put them on the library path yourself"
                + (f" (the lock's native packages: {supplied})" if supplied else "")
            )
        if lost := _build_losses(package):
            yield f"{package.name} is built from source, and the format can't carry {'; '.join(lost)}"
        if package.stands_for:
            yield f"{package.name} stands for {', '.join(package.stands_for)}, which an installer must not add"
    private = {package.file.index for package in packages if package.file} & set(manifest.indexes)
    for name in sorted(private):
        if without_secrets(manifest.indexes[name]) != manifest.indexes[name]:
            yield f"the credentials of index `{name}` are left out; give them to the installer through netrc"


def _build_losses(package: Package) -> list[str]:
    if not (build := package.build):
        return []
    parts = {
        "its build requirements": [f"{each.name}=={each.version}" for each in build.requires],
        "its build variables": list(build.env),
        "its config settings": list(build.config_settings),
        "its patches": [patch.name for patch in build.patches],
        "its generated files": list(build.files),
        "its toolchain": list(filter(None, [build.cuda and f"CUDA {build.cuda}", build.toolchain])),
        "the libraries to bundle": list(build.bundle),
    }
    return [f"{what} ({', '.join(names)})" for what, names in parts.items() if names]
