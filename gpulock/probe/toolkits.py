"""CUDA toolkits that are installed on this machine, and its cuDNN."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gpulock.probe.commands import ask, folders_in, matching, text_of, which

RUNTIME_LIBRARIES = ("cudart", "cublas", "cufft", "curand", "cusolver", "cusparse")
_ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT", "EBROOTCUDA")
_LIBRARY_VARIABLE = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
_LIBRARY_FOLDERS = ("bin", "bin/x64") if os.name == "nt" else ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu")
_NVCC = "nvcc.exe" if os.name == "nt" else "nvcc"


class Toolkit(NamedTuple):
    root: Path
    version: str  # "11.0"
    nvcc: Path | None  # a runtime image has none
    library_folders: tuple[Path, ...]

    def missing_libraries(self) -> list[str]:
        """Empty for a whole toolkit. One that lacks some can still compile."""
        return [name for name in RUNTIME_LIBRARIES if not _library_files(name, self.library_folders)]


def find_toolkit(version: str | None, environ: Mapping[str, str]) -> Toolkit | None:
    """The first whole toolkit of that version (`11.0`, `11`, or any), else the first partial one."""
    partial = None
    for toolkit in installed_toolkits(environ):
        if version is None or f"{toolkit.version}.".startswith(f"{version}."):
            if not toolkit.missing_libraries():
                return toolkit
            partial = partial or toolkit
    return partial


def installed_toolkits(environ: Mapping[str, str]) -> Iterator[Toolkit]:
    """Those that the environment points at, then those in the usual places."""
    seen = set()
    for root in _roots(environ):
        if os.path.isdir(root) and os.path.realpath(root) not in seen:
            seen.add(os.path.realpath(root))
            toolkit = _toolkit_at(root, environ)
            if toolkit:
                yield toolkit


def find_cudnn(toolkit: Toolkit, environ: Mapping[str, str]) -> str | None:
    """The version, such as `8.0`, of the cuDNN that the loader would find beside this toolkit."""
    for folder in (*folders_in(_LIBRARY_VARIABLE, environ), *toolkit.library_folders, *_system_folders()):
        names = [os.path.basename(os.path.realpath(file)) for file in _library_files("cudnn", [folder])]
        if not names:
            continue
        headers = "".join(text_of(header) for header in matching(folder.parent / "include", "cudnn*.h"))
        found = re.search(r"libcudnn\.so\.(\d+)\.(\d+)", " ".join(names))
        found = found or re.search(r"define CUDNN_MAJOR\s+(\d+)\s+#define CUDNN_MINOR\s+(\d+)", headers)
        found = found or re.search(r"cudnn(?:64_|\.so\.)(\d+)", " ".join(names))
        if found:
            return ".".join(found.groups())
    return None


def _roots(environ: Mapping[str, str]) -> Iterator[Path]:
    yield from (Path(environ[variable]) for variable in _ROOT_VARIABLES if environ.get(variable))
    nvcc = which("nvcc", environ)
    if nvcc:
        yield _root_of(nvcc, environ)
    for folder in folders_in(_LIBRARY_VARIABLE, environ):
        if _library_files("cudart", [folder]):
            yield folder.parent
    yield from (Path(environ[variable]) for variable in sorted(environ) if variable.startswith("CUDA_PATH_V"))
    if os.name != "nt":
        yield from (Path("/usr/local/cuda"), Path("/opt/cuda"))
        versioned = matching(Path("/usr/local"), "cuda-*")
        yield from sorted(versioned, key=lambda root: [int(n) for n in re.findall(r"\d+", root.name)], reverse=True)


def _root_of(nvcc: Path, environ: Mapping[str, str]) -> Path:
    """The nvcc on PATH may be a link or a wrapper script. A dry run says where the real one is."""
    root = nvcc.resolve().parent.parent
    if os.path.exists(root / "include/cuda_runtime.h"):
        return root
    here = re.search(r"_HERE_=(.+)", ask([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], environ).err)
    return Path(here[1].strip()).parent if here else root


def _toolkit_at(root: Path, environ: Mapping[str, str]) -> Toolkit | None:
    nvcc = root / "bin" / _NVCC if os.path.isfile(root / "bin" / _NVCC) else None
    found = [folder for pattern in _LIBRARY_FOLDERS for folder in matching(root, pattern) if os.path.isdir(folder)]
    folders = [folder for index, folder in enumerate(found) if not any(map(folder.samefile, found[:index]))]
    version = _version(root, nvcc, folders, environ)
    if not version:
        return None
    if version in ("10.1", "10.2"):  # these two installed cuBLAS among the system's libraries
        folders += [folder for folder in _system_folders() if matching(folder, "libcublas.so.10")]
    return Toolkit(root, version, nvcc, tuple(folders))


def _version(root: Path, nvcc: Path | None, folders: list[Path], environ: Mapping[str, str]) -> str | None:
    found = re.search(r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"(\d+\.\d+)', text_of(root / "version.json"))
    found = found or re.search(r"CUDA Version (\d+\.\d+)", text_of(root / "version.txt"))
    if nvcc and not found:
        found = re.search(r"release (\d+\.\d+)", ask([nvcc, "--version"], environ).out)
    if not found:
        names = " ".join(file.name for file in _library_files("cudart", folders))
        found = re.search(r"libcudart\.so\.(\d+\.\d+)\.", names) or re.search(r"libcudart\.so\.(\d+\.\d+)", names)
    return found[1] if found else None


def _library_files(name: str, folders: Iterable[Path]) -> list[Path]:
    pattern = f"{name}64_*.dll" if os.name == "nt" else f"lib{name}.so*"
    return [file for folder in folders for file in matching(folder, pattern) if os.path.exists(file)]


def _system_folders() -> list[Path]:
    return [*matching(Path("/usr/lib"), "*-linux-gnu"), Path("/usr/lib64")]
