"""Cheap observations of all that a sync's answer depends on. The idle path repeats them: nothing slow is imported."""

from __future__ import annotations

import hashlib
import os
import sys

_DRIVER = "/proc/driver/nvidia"
_NVML = "nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1"
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

Observations = list[list[str]]  # each is a kind, a path, and what was seen


def observe(kind: str, *paths: object) -> Observations:
    return [[kind, str(path), _look(kind, str(path))] for path in paths]


def still_hold(observations: Observations) -> bool:
    return all(_look(kind, path) == seen for kind, path, seen in observations)


def machine_fingerprint() -> str | None:
    """Differs whenever a probe would find another platform, C library, driver or GPU. None if only NVML can tell."""
    facts: list[object] = [sys.platform, [os.environ.get(name) for name in _GPU_VARIABLES]]
    if sys.platform == "win32":
        library = os.path.join(os.environ.get("SYSTEMROOT", ""), "System32", _NVML)
        return _digest(repr([*facts, os.environ.get("COMPUTERNAME"), _look("file", library)]))
    system = os.uname()
    if sys.platform != "linux":
        return _digest(repr([*facts, system.machine, system.release]))
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib/wsl/lib"]
    folders += [f"/usr/lib/{system.machine}-linux-gnu", "/usr/lib64", "/usr/lib"]
    libraries = [seen for folder in folders if folder and (seen := _look("file", f"{folder}/{_NVML}"))]
    devices = sorted(name for name in os.listdir("/dev") if name.startswith(("nvidia", "kfd", "dxg")))
    if libraries and not devices:
        return None
    cards = _look("names", f"{_DRIVER}/gpus").split("\n")
    models = [_look("content", f"/sys/bus/pci/devices/{card}/device") for card in cards]
    facts += [system.machine, os.confstr("CS_GNU_LIBC_VERSION"), _look("content", f"{_DRIVER}/version")]
    facts += [libraries, [name for name in devices if not name.startswith("nvidia-")], models]
    return _digest(repr([*facts, system.nodename if devices and not all(models) else ""]))


def _look(kind: str, path: str) -> str:
    """Empty for what is absent."""
    try:
        if kind == "content":
            with open(path, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()
        if kind == "file":
            status = os.stat(path)
            return f"{status.st_size} {int(status.st_mtime)}"
        if kind == "folder":
            return str(os.path.isdir(path))
        names = sorted(name for name in os.listdir(path) if name != "__pycache__")
        if kind == "packages":  # by names alone, since an image's layers round times off
            listed = (_look("names", os.path.join(path, name)) for name in names if name.endswith(".dist-info"))
            return _digest(repr([names, *listed]))
        return "\n".join(names)
    except OSError:
        return ""


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
