"""Writing pylock.toml and requirements.txt. No I/O."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tomlkit
from packaging.pylock import Pylock, PylockValidationError

from gpulock.errors import GpulockError
from gpulock.hardware.pythons import marker_environment
from gpulock.index.addresses import is_local, local_path
from gpulock.interop.addresses import shown
from gpulock.lockfile.model import LockedTarget, Package, Source


def _heading(target: LockedTarget, losses: Sequence[str], *more: str) -> str:
    lines = [f"Exported by gpulock for target `{target.name}`: {target.machine}, Python {target.python}.", *more]
    lines += [f"Not carried: {loss}" for loss in losses]
    # pip reads `coding: NAME` in a comment at the top as the file's encoding.
    return "".join(f"# {re.sub(r'coding[:=]', 'coding ', shown(line))}\n" for line in lines)


def pylock_text(
    target: LockedTarget,
    packages: Sequence[Package],
    urls: Mapping[str, str],
    losses: Sequence[str],
    root: Path,
    folder: Path,
) -> str:
    markers = marker_environment(target.machine, f"{target.python}.0")
    document = {
        "lock-version": "1.0",
        "environments": [" and ".join(f"{key} == '{markers[key]}'" for key in ("sys_platform", "platform_machine"))],
        "requires-python": ",".join(filter(None, [f"=={target.python}.*", target.python_range])),
        "created-by": "gpulock",
        "packages": [_pylock_package(package, urls, root, folder) for package in packages],
    }
    try:
        Pylock.from_dict(document)
    except PylockValidationError as error:
        raise GpulockError(f"the lock can't be written as pylock.toml: {error}") from error
    return _heading(target, losses) + tomlkit.dumps(document)


def _pylock_package(package: Package, urls: Mapping[str, str], root: Path, folder: Path) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": package.name}
    source, file = package.source, package.file
    where = {}
    if source:
        is_path = source.kind == "path"
        where = {"path": _relative(root / source.location, folder)} if is_path else {"url": _address(source, root)}
        where |= {"subdirectory": source.subdirectory} if source.subdirectory else {}
    if file is None:  # a source tree's version may change with its contents, so the format leaves it out
        assert source
        if source.kind == "git":
            asked = {"requested-revision": source.reference} if source.reference else {}
            return entry | {"vcs": _inline({"type": "git", **where, **asked, "commit-id": source.commit})}
        return entry | {"directory": _inline({**where, "editable": source.editable})}
    entry["version"] = package.version
    facts = {"size": file.size, "hashes": _inline({"sha256": file.sha256})}
    if source:
        return entry | {"archive": _inline(where | facts)}
    url = urls[package.name]
    where = {"path": _relative(local_path(url), folder)} if url.startswith("file:") else {"url": url}
    described = _inline({"name": file.name, **where, **facts})
    if not file.is_wheel:
        return entry | {"sdist": described}
    wheels = tomlkit.array()
    wheels.append(described)
    return entry | {"wheels": wheels}


def _inline(values: Mapping[str, object]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _relative(path: Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # another drive
        return path.as_posix()


def _address(source: Source, root: Path) -> str:
    """A repository on this machine is locked as a relative path, and installers want a URL."""
    return local_path(source.location, root).as_uri() if is_local(source.location) else source.location


def requirements_text(
    target: LockedTarget,
    packages: Sequence[Package],
    urls: Mapping[str, str],
    losses: Sequence[str],
    index: str | None,
    root: Path,
) -> str:
    lines = [f"--index-url {_word(index)}"] if index else []
    lines += [f"--no-binary {_word(each.name)}" for each in packages if each.build and each.file and not each.source]
    for package in packages:
        if package.file:
            lines.append(f"{_requirement(package, urls)} \\\n    --hash=sha256:{_word(package.file.sha256)}")
    for package in packages:
        if not package.file and package.source:
            editable = "-e " if package.source.editable else ""
            lines.append(
                f"# Then: pip install --no-deps {editable}{shown(shlex.quote(_tree(package, package.source, root)))}"
            )
    usage = "From the project's folder: pip install --no-deps -r FILE"
    return _heading(target, losses, usage) + "".join(f"{line}\n" for line in lines)


def _requirement(package: Package, urls: Mapping[str, str]) -> str:
    name, source = _word(package.name), package.source
    if source is None:
        return f"{name} @ {_word(urls[package.name])}" if package.name in urls else f"{name}=={_word(package.version)}"
    if source.kind != "path":
        return f"{name} @ {_word(source.location)}{_fragment(source)}"
    path = _dotted(source.location)
    is_plain = _word(path) == path and not source.subdirectory
    return path if is_plain else f"file:{quote(path)}{_fragment(source)}"


def _tree(package: Package, source: Source, root: Path) -> str:
    if source.kind == "git":
        return f"{package.name} @ git+{_word(_address(source, root))}@{source.commit}{_fragment(source)}"
    return _dotted(Path(source.location, source.subdirectory or "").as_posix())


def _dotted(path: str) -> str:
    """A bare name would be taken for a package of the index."""
    return path if re.match(r"\.\.?(/|$)|/|[A-Za-z]:", path) else f"./{path}"


def _fragment(source: Source) -> str:
    return f"#subdirectory={quote(source.subdirectory)}" if source.subdirectory else ""


def _word(text: str) -> str:
    """Escaped so that pip sees in it no new line, option, comment, marker or variable."""
    return quote(text, safe="%/:=&?~+!,@[]")
