"""Tiny real wheels and sdists, the same bytes every time."""

import base64
import gzip
import hashlib
import io
import json
import re
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

# Needs nothing, and runs on Python 3.6: it zips the wheel that lies unpacked in the source's `wheel` folder.
BACKEND = """\
import base64, hashlib, os, zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    return _build(wheel_directory, False)

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    return _build(wheel_directory, True)

def _build(wheel_directory, editable):
    if os.path.exists("before_build.py"):
        exec(open("before_build.py").read(), {{}})
    members = {{"{stem}.pth": os.path.abspath("wheel").encode()}} if editable else {{}}
    for folder, _, names in os.walk("wheel"):
        for path in (os.path.join(folder, name) for name in names):
            member = os.path.relpath(path, "wheel").replace(os.sep, "/")
            if not editable or member.startswith("{stem}.dist-info/"):
                with open(path, "rb") as file:
                    members[member] = file.read()
    record = ""
    with zipfile.ZipFile(os.path.join(wheel_directory, "{name}"), "w") as wheel:
        for member, data in sorted(members.items()):
            wheel.writestr(zipfile.ZipInfo(member), data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            record += "%s,sha256=%s,%d\\n" % (member, digest, len(data))
        wheel.writestr(zipfile.ZipInfo("{stem}.dist-info/RECORD"), record + "{stem}.dist-info/RECORD,,\\n")
    return "{name}"
"""


@dataclass(frozen=True)
class Release:
    name: str
    version: str
    requires: Sequence[str] = ()
    extras: Mapping[str, Sequence[str]] = field(default_factory=dict)
    requires_python: str | None = None
    # By path in the wheel, in place of the usual NAME/__init__.py with a `__version__`.
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    scripts: Mapping[str, str] = field(default_factory=dict)  # name -> "module:function"
    tags: Sequence[str] = ("py3-none-any",)  # one wheel for each; none for a release that has only a source
    sdist: bool = False
    yanked: str | bool | None = None  # the reason, or True
    uploaded: str | None = None  # "2024-01-31" or "2024-01-31T12:00:00Z"; by default long ago
    build_requires: Sequence[str] = ()
    sdist_metadata: str = "static"  # "static", "egg-info", or "unknown" for one that only its backend can answer for
    # Added to the source, or replacing its files. The backend runs `before_build.py` first, if there is one.
    sdist_files: Mapping[str, str | bytes] = field(default_factory=dict)

    @property
    def project(self):
        return re.sub(r"[-_.]+", "-", self.name).lower()

    @property
    def module(self):
        return self.project.replace("-", "_")

    @property
    def stem(self):
        return f"{self.module}-{Version(self.version)}"


def metadata_text(release, *, metadata_version="2.2", with_requirements=True):
    lines = [f"Metadata-Version: {metadata_version}", f"Name: {release.name}", f"Version: {release.version}"]
    if release.requires_python:
        lines.append(f"Requires-Python: {release.requires_python}")
    if with_requirements:
        lines += [f"Requires-Dist: {line}" for line in release.requires]
        for extra, requires in release.extras.items():
            lines.append(f"Provides-Extra: {extra}")
            for requirement, _, marker in (line.partition(";") for line in requires):
                condition = f"({marker.strip()}) and " if marker else ""
                lines.append(f"Requires-Dist: {requirement} ; {condition}extra == '{extra}'")
    return "\n".join(lines) + "\n"


def wheel_bytes(release, tag="py3-none-any"):
    members = _wheel_members(release, tag)
    record = f"{release.stem}.dist-info/RECORD"
    rows = "".join(f"{name},sha256={_record_hash(data)},{len(data)}\n" for name, data in members.items())
    members[record] = f"{rows}{record},,\n".encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in members.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3
            member.external_attr = (0o100755 if data.startswith(b"#!") else 0o100644) << 16
            wheel.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def source_files(release):
    """The files of the release's source tree, by relative path."""
    files = {f"wheel/{name}": data for name, data in _wheel_members(release, "py3-none-any").items()}
    files["backend.py"] = BACKEND.format(stem=release.stem, name=f"{release.stem}-py3-none-any.whl")
    files["pyproject.toml"] = (
        f"[build-system]\nrequires = {json.dumps(list(release.build_requires))}\n"
        'build-backend = "backend"\nbackend-path = ["."]\n'
    )
    if release.sdist_metadata == "static":
        files["PKG-INFO"] = metadata_text(release)
        files["pyproject.toml"] += _project_table(release)
    else:
        files["PKG-INFO"] = metadata_text(release, metadata_version="1.2", with_requirements=False)
    if release.sdist_metadata == "egg-info":
        files[f"{release.module}.egg-info/PKG-INFO"] = files["PKG-INFO"]
        if requires := _requires_txt(release):
            files[f"{release.module}.egg-info/requires.txt"] = requires
    return _as_bytes(files | dict(release.sdist_files))


def tar_bytes(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in _as_bytes(files).items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1_000_000_000
            tar.addfile(member, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), mtime=0)


def sdist_bytes(release):
    return tar_bytes({f"{release.stem}/{name}": data for name, data in source_files(release).items()})


def write_wheel(release, folder, tag=None):
    tag = tag or release.tags[0]
    return _write(Path(folder, f"{release.stem}-{tag}.whl"), wheel_bytes(release, tag))


def write_sdist(release, folder):
    return _write(Path(folder, f"{release.stem}.tar.gz"), sdist_bytes(release))


def write_source(release, folder):
    """The source as a working tree in `folder` itself, for path and git requirements."""
    for name, data in source_files(release).items():
        _write(Path(folder, name), data)
    return Path(folder)


def _wheel_members(release, tag):
    info = f"{release.stem}.dist-info"
    pythons, abis, platforms = (part.split(".") for part in tag.split("-")[-3:])
    tags = "".join(f"Tag: {python}-{abi}-{platform}\n" for python in pythons for abi in abis for platform in platforms)
    members = dict(release.files) or {f"{release.module}/__init__.py": f'__version__ = "{release.version}"\n'}
    members.setdefault(f"{info}/METADATA", metadata_text(release))
    purelib = str(platforms == ["any"]).lower()
    members.setdefault(f"{info}/WHEEL", f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: {purelib}\n{tags}")
    if release.scripts:
        entries = "".join(f"{name} = {target}\n" for name, target in release.scripts.items())
        members[f"{info}/entry_points.txt"] = f"[console_scripts]\n{entries}"
    return _as_bytes(members)


def _project_table(release):
    lines = ["[project]", f'name = "{release.name}"', f'version = "{release.version}"']
    lines += [f'requires-python = "{release.requires_python}"'] if release.requires_python else []
    lines += [f"dependencies = {json.dumps(list(release.requires))}", "[project.optional-dependencies]"]
    lines += [f'"{extra}" = {json.dumps(list(requires))}' for extra, requires in release.extras.items()]
    return "\n".join(lines) + "\n"


def _requires_txt(release):
    sections = {"": []}
    for extra, requires in {"": release.requires, **release.extras}.items():
        sections.setdefault(extra, [])
        for requirement, _, marker in (line.partition(";") for line in requires):
            sections.setdefault(f"{extra}:{marker.strip()}" if marker else extra, []).append(requirement.strip())
    return "".join(
        (f"\n[{title}]\n" if title else "") + "".join(f"{line}\n" for line in lines)
        for title, lines in sections.items()
    )


def _as_bytes(files):
    return {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}


def _record_hash(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def _write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
